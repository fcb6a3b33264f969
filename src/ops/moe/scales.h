#pragma once

#include "core/view.h"
#include "ops/linear/nvfp4_layout.h"
#include "ops/linear/nvfp4_rows.h"

namespace wootz {

/// The float32 scales of a stack of weights, in any format that has them.
class StackScales {
 public:
  StackScales(const Tensor& weights, const Tensor& scales, const WeightSpec& spec)
      : spec_(spec),
        data_(is_quantized(spec) ? data_of<const float>(scales) : nullptr),
        matrix_stride_(scales.strides[0]) {
    if (spec.format == WeightFormat::nvfp4) {
      data_ = nvfp4::row_scales(weights, spec), matrix_stride_ = weights.strides[0] / int64_t{sizeof(float)};
    } else if (spec.format == WeightFormat::fp8_block) {
      row_stride_ = scales.strides[1], row_shift_ = std::countr_zero(static_cast<uint64_t>(spec.block_rows));
    }
  }

  /// A row's scale, or the first of its chunks'. Rows of padding get another's.
  template <bool kPacked>
  WOOTZ_INLINE const float* of(int matrix, int pair, int side) const {
    const float* own = data_ + matrix * matrix_stride_;
    const int last = static_cast<int>(spec_.n) - 1;
    if (kPacked) return own + clamp(2 * pair + side, 0, last);
    return own + (clamp(static_cast<int>(row_of(spec_, pair, side)), 0, last) >> row_shift_) * row_stride_;
  }

  /// In nvfp4_rows.h: the first word of that row's groups.
  WOOTZ_INLINE const float* of_groups(int matrix, int pair, int side) const {
    const int row = clamp(static_cast<int>(row_of(spec_, pair, side)), 0, static_cast<int>(spec_.n) - 1);
    return data_ + matrix * matrix_stride_ + nvfp4::tiles_at(spec_) + nvfp4::first_word(row, nvfp4::words_of(spec_));
  }

  WOOTZ_INLINE explicit operator bool() const { return data_ != nullptr; }

 private:
  WeightSpec spec_;
  const float* data_;
  int64_t matrix_stride_, row_stride_ = 1;
  int row_shift_ = 0;
};

}  // namespace wootz
