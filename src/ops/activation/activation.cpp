#include "core/check.h"
#include "core/table.h"
#include "ops/activation/kernels.h"

namespace wootz {
namespace {

const Table<ActivationArgs> kKernels("silu_and_mul",
                                     {{"cuda_silu_and_mul", feature::cuda, WOOTZ_IF_CUDA(cuda_silu_and_mul)},
                                      {"cpu_silu_and_mul", feature::cpu, cpu_silu_and_mul}});

}  // namespace

void silu_and_mul(Context& context, const ActivationArgs& given) {
  const auto args = upgrade(given);
  const Check check("silu_and_mul", context.device());
  check.tensor("x", args.x, kFloats, {kAny, kAny});
  check.that(args.x.shape[1] % 2 == 0, "x has width ", args.x.shape[1], ", expected an even one");
  check.tensor("out", args.out, args.x.dtype, {args.x.shape[0], args.x.shape[1] / 2});
  if (args.out.elements()) kKernels.run(context, args);
}

}  // namespace wootz
