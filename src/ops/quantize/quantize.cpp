#include "core/check.h"
#include "core/table.h"
#include "ops/quantize/kernels.h"

namespace wootz {
namespace {

const Table<QuantizeNvfp4Args> kKernels("quantize_nvfp4",
                                        {{"cuda_quantize_nvfp4", feature::cuda, WOOTZ_IF_CUDA(cuda_quantize_nvfp4)},
                                         {"cpu_quantize_nvfp4", feature::cpu, cpu_quantize_nvfp4}});

}  // namespace

void quantize_nvfp4(Context& context, const QuantizeNvfp4Args& given) {
  const auto args = upgrade(given);
  const Check check("quantize_nvfp4", context.device());
  check.tensor("x", args.x, kFloats, {kAny, kAny});
  const int64_t rows = args.x.shape[0], groups = ceil_div(args.x.shape[1], kNvfp4Group);
  check.tensor("codes", args.codes, DType::uint8, {rows, groups * kNvfp4Group / 2});
  check.tensor("scales", args.scales, DType::float8_e4m3, {rows, groups});
  check.tensor("scale", args.scale, DType::float32, {1});
  kKernels.run(context, args);
}

}  // namespace wootz
