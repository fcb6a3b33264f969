#include "core/check.h"
#include "core/table.h"
#include "epilogue/quantizer.h"
#include "ops/norm/kernels.h"

namespace wootz {
namespace {

const Table<RmsNormArgs> kKernels("rms_norm", {{"cuda_rms_norm", feature::cuda, WOOTZ_IF_CUDA(cuda_rms_norm)},
                                               {"cpu_rms_norm", feature::cpu, cpu_rms_norm}});

}  // namespace

void rms_norm(Context& context, const RmsNormArgs& args) {
  const Check check("rms_norm", context.device());
  check.tensor("x", args.x, kFloats, {kAny, kAny});
  const int64_t tokens = args.x.shape[0], width = args.x.shape[1];
  check_output(check, args.out, args.quantizer, tokens, width, args.x.dtype);
  check.optional("weight", args.weight, args.x.dtype, {width});
  check.optional("residual", args.residual, args.x.dtype, {tokens, width});
  check.writes("out", {"x"}), check.writes("residual"), check.writes("scales");
  check.that(args.eps >= 0, "eps is ", args.eps, ", expected 0 or more");
  kKernels.run(context, args);
}

}  // namespace wootz
