// The scales of quantised operands, as kernels read them.
#pragma once

#include "core/view.h"
#include "formats/nvfp4.h"
#include "formats/nvfp4_rows.h"

namespace wootz {

/// `LinearArgs::x_scales`, where an extent of 1 stands for all.
struct TokenScales {
  const float* data;
  int64_t token_stride, block_stride;

  explicit TokenScales(const Tensor& scales)
      : data(data_of<const float>(scales)),
        token_stride(scales.shape[0] > 1 ? scales.strides[0] : 0),
        block_stride(scales.shape[1] > 1 ? scales.strides[1] : 0) {}

  WOOTZ_INLINE const float* at(int64_t token, int64_t k_block) const {
    return data + token * token_stride + k_block * block_stride;
  }
  WOOTZ_INLINE explicit operator bool() const { return data != nullptr; }
};

inline bool has_block_scales(const WeightSpec& spec) {
  return spec.format == WeightFormat::fp8_block || spec.format == kNvfp4Rows;
}

/// Those of a block-scaled GEMM, which change with each K block and so are applied in the main loop.
struct BlockScales {
  TokenScales x;
  View<const float> weight;
  int row_shift;

  explicit BlockScales(const LinearArgs& args)
      : x(args.x_scales.shape[1] == 1 ? Tensor{} : args.x_scales),
        weight(has_block_scales(args.spec) ? args.weight_scales : Tensor{}),
        row_shift(std::countr_zero(static_cast<uint64_t>(args.spec.block_rows))) {}

  /// Of FP8: one for each K block.
  WOOTZ_INLINE const float* of_row(int64_t row) const { return weight.row(row >> row_shift); }
  WOOTZ_INLINE explicit operator bool() const { return static_cast<bool>(weight); }
};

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

  /// A row's scale, or the first of its K blocks'. Rows of padding get another's.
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
