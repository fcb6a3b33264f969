#include "core/check.h"
#include "core/table.h"
#include "epilogue/quantizer.h"
#include "ops/norm/kernels.h"

namespace wootz {
namespace {

void cpu_rms_norm(Context& context, const RmsNormArgs& args) {
  with_isa(context.info(), [&]<Isa kIsa>() {
    cpu_write_rows(context, Recipe(args.out, args.quantizer, args.x.shape[0], args.x.shape[1]), args.x.dtype,
                   [&](int64_t token, float* values) { simd_rms_norm<kIsa>(args, token, values); });
  });
}

const Table<RmsNormArgs> kKernels("rms_norm", {{"cuda_rms_norm", feature::cuda, WOOTZ_IF_CUDA(cuda_rms_norm)},
                                               {"cpu_rms_norm", feature::cpu, cpu_rms_norm}});

}  // namespace

void check_op(const Context& context, const RmsNormArgs& args) {
  const Check check("rms_norm", context.device());
  check.tensor("x", args.x, kFloats, {kAny, kAny});
  const int64_t tokens = args.x.shape[0], width = args.x.shape[1];
  check_output(check, args.out, args.quantizer, tokens, width, args.x.dtype);
  check.optional("weight", args.weight, args.x.dtype, {width});
  check.optional("residual", args.residual, args.x.dtype, {tokens, width});
  check.optional("x_weight", args.x_weight, args.x.dtype, {width});
  check.optional("residual_scale", args.residual_scale, args.x.dtype, {1});
  check.that(!args.x_weight || (args.residual && !args.round_before_weight),
             "x_weight is given, expected it only with residual and without round_before_weight");
  check.that(!args.residual_scale || args.x_weight, "residual_scale is given, expected it only with x_weight");
  check.writes("out", {"x"}), check.writes("residual"), check.writes("scales");
  check.norm(args.eps, args.offset, args.weight || args.x_weight);
}

void rms_norm(Context& context, const RmsNormArgs& args) {
  check_op(context, args);
  kKernels.run(context, args);
}

}  // namespace wootz
