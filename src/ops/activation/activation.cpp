#include "epilogue/activation.h"
#include "core/table.h"
#include "epilogue/quantizer.h"

namespace wootz {
namespace {

const Table<ActivationArgs> kKernels("activation", {{"cuda_activation", feature::cuda, WOOTZ_IF_CUDA(cuda_activate)},
                                                    {"cpu_activation", feature::cpu, cpu_activate}});

const char* name_of(Activation activation) {
  static constexpr const char* kNames[] = {"identity",        "silu_and_mul", "gelu_and_mul",      "gelu_tanh_and_mul",
                                           "fatrelu_and_mul", "mul_and_silu", "swigluoai_and_mul", "gelu_new",
                                           "gelu_fast",       "gelu_quick"};
  const auto index = static_cast<size_t>(activation);
  if (index >= std::size(kNames))
    fail(Error::Kind::argument, "the activation is ", index, ", expected one of wootz::Activation");
  return kNames[index];
}

}  // namespace

void activate(Context& context, const ActivationArgs& args) {
  const Check check(name_of(args.activation), context.device());
  check.tensor("x", args.x, kFloats, {kAny, kAny});
  check_activation_options(check, args);
  const Inputs inputs = inputs_of(args.activation);
  check.that(inputs == Inputs::one || args.x.shape[1] % 2 == 0, "x has width ", args.x.shape[1],
             ", expected an even one");
  check_output(check, args.out, args.quantizer, args.x.shape[0], result_width(args), args.x.dtype);
  inputs == Inputs::neighbours ? check.writes("out") : check.writes("out", {"x"});
  check.writes("scales");
  kKernels.run(context, args);
}

}  // namespace wootz
