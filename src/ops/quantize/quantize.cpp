#include "core/table.h"
#include "ops/quantize/kernels.h"

namespace wootz {
namespace {

const Table<QuantizeArgs> kQuantizeKernels("quantize", {{"cuda_quantize", feature::cuda, WOOTZ_IF_CUDA(cuda_quantize)},
                                                        {"cpu_quantize", feature::cpu, cpu_quantize}});

const Table<TensorScaleArgs> kScaleKernels("tensor_scale",
                                           {{"cuda_tensor_scale", feature::cuda, WOOTZ_IF_CUDA(cuda_tensor_scale)},
                                            {"cpu_tensor_scale", feature::cpu, cpu_tensor_scale}});

const Table<WidenNvfp4Args> kWidenKernels("widen_nvfp4",
                                          {{"cuda_widen_nvfp4", feature::cuda, WOOTZ_IF_CUDA(cuda_widen_nvfp4)},
                                           {"cpu_widen_nvfp4", feature::cpu, cpu_widen_nvfp4}});

}  // namespace

void check_nvfp4(const Check& check, const char* name, const Tensor& codes, const Tensor& scales, bool swizzled,
                 int64_t tokens, int64_t width) {
  const int64_t groups = ceil_div(width, kNvfp4Group);
  check.tensor(name, codes, DType::uint8, {tokens, groups * kNvfp4Group / 2});
  if (!swizzled) return check.tensor("scales", scales, DType::float8_e4m3, {tokens, groups}, kAnyStrides);
  check.tensor("scales", scales, DType::float8_e4m3,
               {round_up(tokens, kSwizzleRows), round_up(groups, kSwizzleColumns)});
  check.that(!scales.elements() || scales.strides[0] == scales.shape[1], "scales has rows ", scales.strides[0],
             " apart, expected ", scales.shape[1]);
}

void check_output(const Check& check, const Tensor& out, const Quantizer& q, int64_t tokens, int64_t width,
                  DType dtype) {
  using enum Quantization;
  check.that(q.format >= none && q.format <= nvfp4, "the quantisation is ", static_cast<int64_t>(q.format),
             ", expected one of wootz::Quantization");
  check.that(!q.swizzled || q.format == nvfp4, "swizzled is set, expected it only for NVFP4");
  check.that(!q.power_of_two || q.format == fp8_token || q.format == fp8_group,
             "power_of_two is set, expected it only for FP8 scales that are measured");
  if (q.format == none) return check.tensor("out", out, dtype, {tokens, width});
  if (q.format == nvfp4) {
    check_nvfp4(check, "out", out, q.scales, q.swizzled != 0, tokens, width);
    return check.tensor("scale", q.scale, DType::float32, {1, 1});
  }

  check.tensor("out", out, DType::float8_e4m3, {tokens, width});
  check.that(q.group_rows >= 0 && q.group_columns >= 0, "a group is [", q.group_rows, ", ", q.group_columns,
             "], expected 0 or more");
  auto groups = [](int64_t extent, int64_t group) { return group ? ceil_div(extent, group) : 1; };
  if (q.format == fp8_static) {
    return check.tensor("scale", q.scale, DType::float32,
                        {groups(tokens, q.group_rows), groups(width, q.group_columns)}, kAnyStrides);
  }
  const bool usual = q.group_columns == 32 || q.group_columns == 64 || q.group_columns == 128;
  check.that(q.format == fp8_token ? !q.group_columns : usual, "a group has ", q.group_columns, " columns, expected ",
             q.format == fp8_token ? "0" : "32, 64 or 128");
  check.tensor("scales", q.scales, DType::float32, {tokens, groups(width, q.group_columns)}, kAnyStrides);
  check.optional("scale", q.scale, DType::float32, {1, 1});
}

void quantize(Context& context, const QuantizeArgs& args) {
  const Check check("quantize", context.device());
  check.tensor("x", args.x, kFloats, {kAny, kAny});
  check_output(check, args.out, args.quantizer, args.x.shape[0], args.x.shape[1], args.x.dtype);
  check.writes("out"), check.writes("scales");
  kQuantizeKernels.run(context, args);
}

void tensor_scale(Context& context, const TensorScaleArgs& args) {
  const Check check("tensor_scale", context.device());
  check.tensor("x", args.x, kFloats, {kAny, kAny});
  check.tensor("out", args.out, DType::float32, {1, 1});
  check.that(args.range > 0, "range is ", args.range, ", expected more than 0");
  check.writes("out");
  kScaleKernels.run(context, args);
}

void widen_nvfp4(Context& context, const WidenNvfp4Args& args) {
  const Check check("widen_nvfp4", context.device());
  check.tensor("out", args.out, kFloats, {kAny, kAny});
  check_nvfp4(check, "codes", args.codes, args.scales, args.swizzled != 0, args.out.shape[0], args.out.shape[1]);
  check.writes("out");
  kWidenKernels.run(context, args);
}

}  // namespace wootz
