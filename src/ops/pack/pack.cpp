#include "core/parallel.h"
#include "core/table.h"
#include "ops/pack/kernels.h"

namespace wootz {
namespace {

template <class Args>
void on_cpu(Context& context, const Args& args) {
  with_job(args, [&](const auto& job) { run_job(context, job); });
}

const Table<PackArgs> kPackKernels("pack", {{"cuda_pack", feature::cuda, WOOTZ_IF_CUDA(cuda_pack)},
                                            {"cpu_pack", feature::cpu, on_cpu}});

const Table<DequantizeArgs> kDequantizeKernels("dequantize",
                                               {{"cuda_dequantize", feature::cuda, WOOTZ_IF_CUDA(cuda_dequantize)},
                                                {"cpu_dequantize", feature::cpu, on_cpu}});

}  // namespace

int64_t packed_size(const WeightSpec& spec) { return checked_packed_size(Check("packed_size", Device::cpu()), spec); }

void pack(Context& context, const PackArgs& args) {
  const Check check("pack", context.device());
  check.tensor("out", args.out, DType::uint8, {checked_packed_size(check, args.spec)});
  check.aligned("out", args.out);
  with_format(args.spec, [&]<class Format>() {
    if constexpr (Packed<Format>) Format::check(check, args);
  });
  check.writes("out");
  kPackKernels.run(context, args);
  fence(context);
}

void dequantize(Context& context, const DequantizeArgs& args) {
  const Check check("dequantize", context.device());
  check_spec(check, args.spec);
  check.that(is_quantized(args.spec), "the weight is not quantised, expected FP8 or NVFP4");
  check_weight(check, args.weight, args.weight_scales, args.spec, DType::none);
  check.tensor("out", args.out, DType::float32, {args.spec.n, args.spec.k});
  check.writes("out");
  kDequantizeKernels.run(context, args);
}

}  // namespace wootz
