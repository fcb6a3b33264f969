#include "epilogue/quantizer.h"

#include <algorithm>
#include <vector>

#include "core/parallel.h"

namespace wootz {
namespace {

void write_fp8(const Recipe& r, int64_t token, const float* values) {
  auto* codes = reinterpret_cast<E4M3*>(r.out.row(token));
  if (r.format == Quantization::fp8_static) {
    for (int64_t i = 0; i < r.width; ++i) codes[i] = E4M3(values[i] * (1 / r.static_scale(token, i)));
    return;
  }
  for (int64_t group = 0; group < r.scale_columns; ++group) {
    const int64_t first = group * r.group_columns, end = std::min(first + r.group_columns, r.width);
    float largest = 0;
    for (int64_t i = first; i < end; ++i) largest = std::max(largest, std::fabs(values[i]));
    const float scale = r.scales(token, group) = r.fp8_scale(largest, r.load_given());
    for (int64_t i = first; i < end; ++i) codes[i] = E4M3(values[i] / scale);
  }
}

void write_nvfp4(const Recipe& r, int64_t token, const float* values) {
  for (int64_t first = 0; first < r.width; first += kNvfp4Group) {
    uint32_t largest = 0;
    for (int i = 0; i < kNvfp4Group; ++i) largest = std::max(largest, magnitude_bits(values[first + i]));
    const E4M3 scale = r.narrow_scales(token, first / kNvfp4Group) =
        Recipe::nvfp4_scale(bit_cast<float>(largest), r.load_given());
    for (int64_t i = first; i < first + kNvfp4Group; i += 2) {
      r.out.row(token)[i / 2] =
          static_cast<char>(Recipe::nvfp4_codes(values[i], values[i + 1], float(scale) * r.load_given()));
    }
  }
}

}  // namespace

void cpu_write_rows(const Context& context, const Recipe& r, DType dtype,
                    const std::function<void(int64_t, float*)>& compute) {
  if (r.narrow_scales.swizzled) std::fill_n(r.narrow_scales.data, r.scale_rows * r.scale_columns, E4M3{});
  parallel_for(context, r.tokens, 8 * (r.tokens - 1) * r.width, [&](int64_t begin, int64_t end) {
    std::vector<float> values(round_up(r.width, kNvfp4Group));
    for (int64_t token = begin; token < end; ++token) {
      compute(token, values.data());
      if (r.format == Quantization::none) {
        with_float_type(dtype, [&]<class T>() {
          for (int64_t i = 0; i < r.width; ++i) reinterpret_cast<T*>(r.out.row(token))[i] = T(values[i]);
        });
      } else {
        (r.format == Quantization::nvfp4 ? write_nvfp4 : write_fp8)(r, token, values.data());
      }
    }
  });
}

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

}  // namespace wootz
