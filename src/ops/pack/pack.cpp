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
  const int64_t bytes = checked_packed_size(check, args.spec);
  if (args.out || !args.misfit) check.tensor("out", args.out, DType::uint8, {bytes});
  check.aligned("out", args.out);
  with_format(args.spec, [&]<class Format>() {
    if constexpr (Packed<Format>) Format::check(check, args);
  });
  check.refuse_unseen(
      {{"scales", args.scales}, {"row_scales", args.row_scales}, {"zeros", args.zeros}, {"misfit", args.misfit}},
      "for this format");
  check.writes("out"), check.writes("misfit");
  kPackKernels.run(context, args);
  fence(context);
}

void dequantize(Context& context, const DequantizeArgs& args) {
  const Check check("dequantize", context.device());
  check_spec(check, args.spec);
  check.that(is_quantized(args.spec), "the weight is not quantised, expected another format than plain or dense");
  check_weight(check, args.weight, args.weight_scales, args.spec, DType::none);
  check.optional("rows", args.rows, kIndices, {kAny});
  check.tensor("out", args.out, kFloats, {args.rows ? args.rows.shape[0] : args.spec.n, args.spec.k});
  check.writes("out");
  kDequantizeKernels.run(context, args);
}

}  // namespace wootz
