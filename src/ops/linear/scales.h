// The scales of quantised operands, as kernels read them.
#pragma once

#include "core/view.h"
#include "ops/linear/nvfp4_layout.h"
#include "ops/linear/nvfp4_rows.h"

namespace wootz {

/// `LinearArgs::x_scales`, where an extent of 1 stands for all.
struct TokenScales {
  const float* data;
  int64_t token_stride, chunk_stride;

  explicit TokenScales(const Tensor& scales)
      : data(data_of<const float>(scales)),
        token_stride(scales.shape[0] > 1 ? scales.strides[0] : 0),
        chunk_stride(scales.shape[1] > 1 ? scales.strides[1] : 0) {}

  WOOTZ_INLINE const float* at(int64_t token, int64_t chunk) const {
    return data + token * token_stride + chunk * chunk_stride;
  }
  WOOTZ_INLINE explicit operator bool() const { return data != nullptr; }
};

inline bool has_block_scales(const WeightSpec& spec) {
  return spec.format == WeightFormat::fp8_block || spec.format == kNvfp4Rows;
}

/// Those of a block-scaled product, which change with each chunk and so are applied in the main loop.
struct BlockScales {
  TokenScales x;
  View<const float> weight;
  int row_shift;

  explicit BlockScales(const LinearArgs& args)
      : x(args.x_scales.shape[1] == 1 ? Tensor{} : args.x_scales),
        weight(has_block_scales(args.spec) ? args.weight_scales : Tensor{}),
        row_shift(std::countr_zero(static_cast<uint64_t>(args.spec.block_rows))) {}

  /// Of FP8: one for each chunk.
  WOOTZ_INLINE const float* of_row(int64_t row) const { return weight.row(row >> row_shift); }
  WOOTZ_INLINE explicit operator bool() const { return static_cast<bool>(weight); }
};

}  // namespace wootz
