#include "formats/formats.h"

namespace wootz {

const FormatInfo& info_of(const WeightSpec& spec) {
  const FormatInfo* info = &Dense::kInfo;
  with_format(spec, [&]<class Format>() { info = &Format::kInfo; });
  return *info;
}

void check_spec(const Check& check, const WeightSpec& spec) {
  check.that(with_format(spec, []<class>() {}), "the weight's format is ", static_cast<int64_t>(spec.format),
             ", expected one of wootz::WeightFormat");
  check.that(spec.n >= 0 && spec.k >= 0 && spec.n <= kMaxExtent && spec.k <= kMaxExtent, "the weight is [", spec.n,
             ", ", spec.k, "], expected extents from 0 to 2^30");
  check.that(!spec.gated || spec.n % 2 == 0, "the gated weight has ", spec.n, " rows, expected an even number");
  check.that(spec.activations == Precision::unquantized || spec.activations == info_of(spec).precision,
             "the activations' precision is ", static_cast<int64_t>(spec.activations),
             ", expected 0 or the weight's own");
  check.that(spec.format == WeightFormat::int4 ? spec.group >= 0 && spec.group % 32 == 0 : spec.group == 0, "group is ",
             spec.group, ", expected 0, or for INT4 a multiple of 32");
  check.that(spec.format == WeightFormat::int4 || !spec.zero_points, "zero_points is set, expected it only for INT4");
}

int64_t checked_packed_size(const Check& check, const WeightSpec& spec) {
  check_spec(check, spec);
  int64_t bytes = -1;
  with_format(spec, [&]<class Format>() {
    if constexpr (Packed<Format>) bytes = Format::packed_size(spec);
  });
  check.that(bytes >= 0, "the weight's format is ", static_cast<int64_t>(spec.format),
             ", expected one that needs packing: 16-bit and FP8 weights are used as they are");
  return bytes;
}

void check_weight(const Check& check, const Tensor& weight, const Tensor& scales, const WeightSpec& spec, DType dtype) {
  check.that(info_of(spec).dtype != DType::bfloat16 || dtype != DType::float16,
             "x has dtype float16, expected bfloat16, as the weight has");
  with_format(spec, [&]<class Format>() {
    if constexpr (Packed<Format>) {
      check.tensor("weight", weight, DType::uint8, {Format::packed_size(spec)});
      check.aligned("weight", weight);
    } else {
      Format::check(check, weight, scales, spec, dtype);
    }
  });
}

void check_stack(const Check& check, const Tensor& weights, const Tensor& scales, const WeightSpec& spec, DType dtype,
                 int64_t count) {
  auto first_of = [&](const char* name, const Tensor& stack) {
    check.that(!stack || (stack.dims > 1 && stack.dims <= 3 && stack.shape[0] == count), name, " has ", stack.dims,
               " dimensions and ", stack.shape[0], " entries, expected a stack of ", count);
    return select(stack, 0, 0);
  };
  const Tensor first = first_of("weight", weights), first_scales = first_of("weight_scales", scales);
  if (count == 0) return;
  check.note("weight", weights), check.note("weight_scales", scales);
  check_weight(check, first, first_scales, spec, dtype);
  check.that(first.dims > 1 || rows_aligned(16, weights), "weight has stride ", weights.strides[0],
             ", expected a multiple of 16");
}

void open_weight(Tensor& weight, Tensor& scales, const WeightSpec& spec) {
  with_format(spec, [&]<class Format>() {
    if constexpr (Packed<Format>) {
      if (weight.dims > 0) Format::open(weight, scales, spec);
    }
  });
}

}  // namespace wootz
