// The scales of quantised operands, as kernels read them.
#pragma once

#include "formats/format.h"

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

/// The layout of `Quantizer::swizzled`. A word has the scales of four groups, and a panel a word for each of its rows.
namespace swizzled_scales {

inline constexpr int kWordColumns = 4 * kNvfp4Group, kPanelRows = 128;

WOOTZ_INLINE int64_t words_of(const WeightSpec& spec) { return ceil_div(spec.k, kWordColumns); }

/// Among a weight's scales they follow those of the rows, after so many words.
WOOTZ_INLINE int64_t offset(const WeightSpec& spec) { return round_up(spec.n, kPanelRows); }

/// Of a row. Its next is kPanelRows further.
WOOTZ_INLINE int64_t first_word(uint32_t row, int64_t words) {
  return row / kPanelRows * words * kPanelRows + row % 32 * 4 + row / 32 % 4;
}

WOOTZ_INLINE int64_t byte_at(uint32_t row, int64_t group, int64_t words) {
  return 4 * (first_word(row, words) + group / 4 * kPanelRows) + group % 4;
}

/// Those of a weight's row.
WOOTZ_INLINE const float* of_row(const float* scales, const WeightSpec& spec, int row) {
  return scales + offset(spec) + first_word(row, words_of(spec));
}

}  // namespace swizzled_scales

/// Those of a block-scaled GEMM, which change with each K block and so are applied in the main loop.
struct BlockScales {
  TokenScales x;
  View<const float> weight;
  int row_shift;

  explicit BlockScales(const LinearArgs& args)
      : x(args.x_scales.shape[1] == 1 ? Tensor{} : args.x_scales),
        weight(info_of(args.spec).scales_in_mainloop() ? args.weight_scales : Tensor{}),
        row_shift(std::countr_zero(static_cast<uint64_t>(args.spec.block_rows))) {}

  /// Of FP8: one for each K block.
  WOOTZ_INLINE const float* of_row(int64_t row) const { return weight.row(row >> row_shift); }
  WOOTZ_INLINE explicit operator bool() const { return static_cast<bool>(weight); }
};

/// The float32 scales of a stack of weights, in any format that has them.
class StackScales {
 public:
  StackScales(const Tensor& scales, const WeightSpec& spec)
      : spec_(spec),
        data_(is_quantized(spec) ? data_of<const float>(scales) : nullptr),
        matrix_stride_(scales.strides[0]) {
    if (info_of(spec).block_scales) {
      row_stride_ = scales.strides[1], row_shift_ = std::countr_zero(static_cast<uint64_t>(spec.block_rows));
    }
  }

  /// A row's scale, or the first of its K blocks'. Rows of padding get another's.
  template <bool kTiled>
  WOOTZ_INLINE const float* of(int matrix, int pair, int side) const {
    const float* own = data_ + matrix * matrix_stride_;
    const int last = static_cast<int>(spec_.n) - 1;
    if (kTiled) return own + clamp(2 * pair + side, 0, last);
    return own + (clamp(static_cast<int>(row_of(spec_, pair, side)), 0, last) >> row_shift_) * row_stride_;
  }

  /// The first word of that row's group scales.
  WOOTZ_INLINE const float* of_groups(int matrix, int pair, int side) const {
    const int row = clamp(static_cast<int>(row_of(spec_, pair, side)), 0, static_cast<int>(spec_.n) - 1);
    return swizzled_scales::of_row(data_ + matrix * matrix_stride_, spec_, row);
  }

  WOOTZ_INLINE explicit operator bool() const { return data_ != nullptr; }

 private:
  WeightSpec spec_;
  const float* data_;
  int64_t matrix_stride_, row_stride_ = 1;
  int row_shift_ = 0;
};

}  // namespace wootz
