// The arithmetic and the addresses of a `Quantizer`, which the CPU and the GPU share. Divisions are exact, so that both
// give the same codes.
#pragma once

#include <functional>

#include "core/check.h"
#include "core/view.h"
#include "wootz/quantize.h"

namespace wootz {

inline constexpr float kLeastMaximum = 1e-10f;
inline constexpr int kSwizzleRows = 128, kSwizzleColumns = 4;

/// Checks NVFP4 codes and their scales, for values of this shape.
void check_nvfp4(const Check& check, const char* name, const Tensor& codes, const Tensor& scales, bool swizzled,
                 int64_t tokens, int64_t width);

/// Checks an op's `out` and its quantiser, for a result of this shape and dtype.
void check_output(const Check& check, const Tensor& out, const Quantizer& quantizer, int64_t tokens, int64_t width,
                  DType dtype);

WOOTZ_INLINE float next_power_of_two(float scale) {
  return bit_cast<float>((bit_cast<uint32_t>(scale) + 0x7FFFFF) & 0x7F800000);
}

WOOTZ_INLINE float measured_fp8_scale(float largest, Quantization format, bool power_of_two) {
  const float scale = fmaxf(largest, format == Quantization::fp8_token ? 0x1p-9f : kLeastMaximum) / E4M3::kMax;
  return power_of_two ? next_power_of_two(scale) : scale;
}

/// A matrix of scales with any strides, or swizzled.
template <class T>
struct ScaleMatrix {
  T* data;
  int64_t row_stride, column_stride;
  bool swizzled;

  explicit ScaleMatrix(const Tensor& scales, bool swizzled = false)
      : data(data_of<T>(scales)),
        row_stride(swizzled ? scales.shape[1] : scales.strides[0]),
        column_stride(scales.strides[1]),
        swizzled(swizzled) {}

  WOOTZ_INLINE T& operator()(int64_t row, int64_t column) const {
    if (!swizzled) return data[row * row_stride + column * column_stride];
    const auto r = static_cast<uint64_t>(row), c = static_cast<uint64_t>(column);
    return data[r / 128 * 128 * row_stride + c / 4 * 512 + r % 32 * 16 + r / 32 % 4 * 4 + c % 4];
  }
};

struct Recipe {
  Quantization format;
  View<char> out;  ///< Its stride counts bytes.
  ScaleMatrix<float> scales;
  ScaleMatrix<E4M3> narrow_scales;
  ScaleMatrix<const float> given;
  int64_t tokens, width;
  int64_t scale_rows, scale_columns;  ///< With any padding.
  int64_t group_rows, group_columns;
  bool one_given, power_of_two;

  Recipe(const Tensor& codes, const Quantizer& q, int64_t tokens, int64_t width)
      : format(q.format),
        out(bytes_of(codes)),
        scales(q.scales),
        narrow_scales(q.scales, q.swizzled != 0),
        given(q.scale),
        tokens(tokens),
        width(width),
        scale_rows(q.swizzled ? q.scales.shape[0] : tokens),
        scale_columns(q.scales.shape[1]),
        group_rows(q.group_rows ? q.group_rows : tokens),
        group_columns(format == Quantization::nvfp4 ? kNvfp4Group : (q.group_columns ? q.group_columns : width)),
        one_given(q.scale.elements() == 1),
        power_of_two(q.power_of_two != 0) {}

  /// The one scale or limit that was given. The FP8 formats without one have no limit.
  WOOTZ_INLINE float load_given() const { return given.data ? *given.data : INFINITY; }

  WOOTZ_INLINE float static_scale(int64_t token, int64_t column) const {
    return given(token / group_rows, column / group_columns);
  }

  WOOTZ_INLINE float fp8_scale(float largest, float limit) const {
    return measured_fp8_scale(fminf(largest, limit), format, power_of_two);
  }

  /// Codes cannot hold a NaN, so `largest` and then the scale do.
  WOOTZ_INLINE static E4M3 nvfp4_scale(float largest, float global) {
    return E4M3(largest == 0 ? 0 : largest / (E2M1::kMax * global));
  }

  /// `step` is the group's scale times the global one.
  WOOTZ_INLINE static uint8_t nvfp4_codes(float even, float odd, float step) {
    return step > 0 ? E2M1(even / step).bits | E2M1(odd / step).bits << 4 : 0;
  }
};

/// Writes an op's result on the CPU. `compute(token, values)` gives a row, rounded to `dtype`.
void cpu_write_rows(const Context& context, const Recipe& recipe, DType dtype,
                    const std::function<void(int64_t, float*)>& compute);

/// Magnitudes sort as their bits do, with NaN above all.
WOOTZ_INLINE uint32_t magnitude_bits(float value) { return bit_cast<uint32_t>(value) & 0x7FFFFFFF; }

}  // namespace wootz
