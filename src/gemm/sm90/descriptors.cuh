// How TMA sees the operands of the `wgmma` main loops.
#pragma once

#include "core/view.h"
#include "device/tma.cuh"
#include "formats/formats.h"
#include "gemm/sm90/config.h"

namespace wootz {

inline TmaDescriptor describe_rows(const Tensor& matrix, int rows, TmaDescriptor::Dimension stack = {}) {
  return {matrix.data, row_bytes(matrix), {{matrix.shape[0], row_pitch(matrix), rows}, {}, stack}};
}

/// A box is so many rows of a stage, by pairs. `weight` may be the first of a `stack`.
inline TmaDescriptor describe_weights(const Tensor& weight, const WeightSpec& spec, int rows, int depth,
                                      TmaDescriptor::Dimension stack = {}) {
  if (const FormatInfo& format = info_of(spec); format.tiled) {
    const int64_t tile_lines = lines_of_tile(format.tile_bytes), lines = k_blocks_of(spec) * tile_lines;
    const int line = format.tile_bytes / static_cast<int>(tile_lines);
    return {weight.data,
            line,
            {{lines, line, depth * tile_lines}, {warp_tiles_of(spec), lines * line, rows / kWarpTileRows}, stack},
            /*swizzle=*/false,
            line};
  }
  if (!spec.gated) return describe_rows(weight, rows, stack);
  const int64_t pitch = row_pitch(weight);
  return {weight.data, row_bytes(weight), {{2, spec.n / 2 * pitch, 2}, {spec.n / 2, pitch, rows / 2}, stack}};
}

/// Where a stage's weights are for that descriptor. With multicast, a box is one `half` of the rows.
template <class Mainloop>
WOOTZ_DEVICE int4 weights_corner(bool gated, int first_pair, int k_block, int half = 0, int matrix = 0) {
  const int pair = first_pair + half * (Mainloop::kShape.rows() / 4);
  if (Mainloop::kShape.dequantizes())
    return {0, k_block * lines_of_tile(Mainloop::kShape.tile_bytes), pair / kWarpTilePairs, matrix};
  return gated ? int4{k_block * kRowBytes, 0, pair, matrix} : int4{k_block * kRowBytes, 2 * pair, 0, matrix};
}

/// Where such a half goes, given the place of the whole.
template <class Mainloop>
WOOTZ_DEVICE SharedAddress weights_half(SharedAddress weights, int half) {
  return weights + half * (Mainloop::kShape.weight_bytes() / 2);
}

}  // namespace wootz
