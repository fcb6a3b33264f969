#include "core/paging.h"
#include "core/table.h"
#include "epilogue/quantizer.h"
#include "ops/gate/kernels.h"

namespace wootz {
namespace {

void cpu_gate(Context& context, const GateArgs& args) {
  const Recipe recipe(args.out, args.quantizer, args.x.shape[0], args.x.shape[1]);
  with_float_type(args.x.dtype, [&]<class T>() {
    const Gating<T> gating(args);
    cpu_write_rows(context, recipe, args.x.dtype, [&](int64_t token, float* values) {
      gating.compute(token, 0, static_cast<int>(recipe.width), [&](int i, T result) { values[i] = float(result); });
    });
  });
}

const Table<GateArgs> kKernels("gate", {{"cuda_gate", feature::cuda, WOOTZ_IF_CUDA(cuda_gate)},
                                        {"cpu_gate", feature::cpu, cpu_gate}});

}  // namespace

void check_op(const Context& context, const GateArgs& args) {
  const Check check("gate", context.device());
  check.tensor("x", args.x, kFloats, {kAny, kAny});
  const int64_t tokens = args.x.shape[0], width = args.x.shape[1];
  check.that(width <= kMaxPositions, "x has width ", width, ", expected under 2^30");
  check.tensor("gates", args.gates, args.x.dtype, {tokens, kAny, kAny});
  const int64_t gates = args.gates.shape[1] * args.gates.shape[2];
  check.that(gates == width, "gates has ", gates, " values for a token, expected ", width);
  check.that(args.activation == Activation::sigmoid || is_fusable(args.activation), "activation is ",
             static_cast<int64_t>(args.activation), ", expected sigmoid, silu, gelu or gelu_tanh");
  check.optional("weight", args.weight, args.x.dtype, {kAny});
  const int64_t dim = args.weight ? args.weight.shape[0] : 1;
  check.that(dim > 0 && width % dim == 0, "weight has ", dim, " values, expected a divisor of ", width);
  check.norm(args.eps, 0, true);
  check_output(check, args.out, args.quantizer, tokens, width, args.x.dtype);
  check.writes("out"), check.writes("scales");
}

void gate(Context& context, const GateArgs& args) {
  check_op(context, args);
  kKernels.run(context, args);
}

}  // namespace wootz
