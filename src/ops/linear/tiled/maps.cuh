// How the copy engine sees the operands of the `wgmma` main loops.
#pragma once

#include "core/view.h"
#include "device/bulk_copy.cuh"
#include "ops/linear/nvfp4_layout.h"

namespace wootz {

inline TensorMap map_rows(const Tensor& matrix, int rows, TensorMap::Dimension stack = {}) {
  return {matrix.data, row_bytes(matrix), {{matrix.shape[0], row_pitch(matrix), rows}, {}, stack}};
}

/// A box is so many rows of a stage, by pairs. `weight` may be the first of a `stack`.
inline TensorMap map_weights(const Tensor& weight, const WeightSpec& spec, int rows, int depth,
                             TensorMap::Dimension stack = {}) {
  if (spec.format == WeightFormat::nvfp4) {
    const int64_t lines = chunks_of(spec) * nvfp4::kChunkLines;
    return {weight.data,
            kRowBytes,
            {{lines, kRowBytes, depth * nvfp4::kChunkLines},
             {strips_of(spec), lines * kRowBytes, rows / kStripRows},
             stack},
            /*swizzle=*/false};
  }
  if (!spec.gated) return map_rows(weight, rows, stack);
  const int64_t pitch = row_pitch(weight);
  return {weight.data, row_bytes(weight), {{2, spec.n / 2 * pitch, 2}, {spec.n / 2, pitch, rows / 2}, stack}};
}

/// Where a stage's weights are in that map. For two blocks that share them, a box is one `half` of the rows.
template <class Product>
WOOTZ_DEVICE int4 weights_corner(bool gated, int first_pair, int chunk, int half = 0, int matrix = 0) {
  const int pair = first_pair + half * (Product::kShape.rows() / 4);
  if (Product::kShape.packed()) return {0, chunk * nvfp4::kChunkLines, pair / kStripPairs, matrix};
  return gated ? int4{chunk * kRowBytes, 0, pair, matrix} : int4{chunk * kRowBytes, 2 * pair, 0, matrix};
}

/// Where such a half goes, given the place of the whole.
template <class Product>
WOOTZ_DEVICE SharedAddress weights_half(SharedAddress weights, int half) {
  return weights + half * (Product::kShape.weight_bytes() / 2);
}

}  // namespace wootz
