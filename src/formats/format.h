// How every linear kernel cuts a weight: rows into pairs (a gate row with its value row, or else neighbours), pairs
// into warp tiles of 16, and columns into K blocks.
#pragma once

#include "core/common.h"
#include "wootz/linear.h"

namespace wootz {

inline constexpr int kWarpTilePairs = 16, kWarpTileRows = 2 * kWarpTilePairs;

/// A K block is so many bytes of a row-major weight's row: one line of TMA's swizzle.
inline constexpr int kRowBytes = 128;

/// The columns of a K block. An FP8 K block is also what a block scale covers.
inline constexpr int kBlockK = 64, kFp8BlockK = 128, kFp4BlockK = 256;

/// What kernels see of an NVFP4 weight in the layout of nvfp4_rows.h. It is row-major, and to them not `nvfp4`.
inline constexpr auto kNvfp4Rows = static_cast<WeightFormat>(int64_t{1} << 32);

WOOTZ_INLINE bool is_quantized(const WeightSpec& spec) {
  return spec.format != WeightFormat::plain && spec.format != WeightFormat::dense;
}

WOOTZ_INLINE bool is_fp8(const WeightSpec& spec) {
  return spec.format == WeightFormat::fp8 || spec.format == WeightFormat::fp8_block;
}

/// The row of the weight that is on `side` (0 or 1) of a pair. It is n or more in padding.
WOOTZ_INLINE int64_t row_of(const WeightSpec& spec, int64_t pair, int side) {
  if (!spec.gated) return 2 * pair + side;
  return pair < spec.n / 2 ? pair + side * (spec.n / 2) : spec.n;
}

WOOTZ_INLINE int64_t warp_tiles_of(const WeightSpec& spec) { return ceil_div(spec.n, kWarpTileRows); }

WOOTZ_INLINE int block_k(const WeightSpec& spec) {
  return spec.format == kNvfp4Rows ? kFp4BlockK : (is_fp8(spec) ? kFp8BlockK : kBlockK);
}

WOOTZ_INLINE int64_t k_blocks_of(const WeightSpec& spec) {
  if (spec.format == kNvfp4Rows) return ceil_div(spec.k, kFp4BlockK);
  return is_fp8(spec) ? ceil_div(spec.k, kFp8BlockK) : ceil_div(spec.k, kBlockK);
}

/// The sm90 GEMM splits K at multiples of so many K blocks, in all its shapes alike.
constexpr int grain_of(bool packed) { return packed ? 2 : 1; }

/// The lines of kRowBytes that a token has in a K block: several where 16-bit activations meet narrower rows.
WOOTZ_INLINE int x_lines_of(const WeightSpec& spec) {
  return spec.activations == Precision::fp8 ? 1 : block_k(spec) / kBlockK;
}

}  // namespace wootz
