// The main loop's step on `mma.sync`, which the small-M GEMM and the decode MoE share: a warp multiplies one tile of
// any format in shared memory by a few tiles of 8 tokens.
#pragma once

#include "device/copy.cuh"
#include "formats/formats.h"

namespace wootz {

/// Whether a tile takes so many registers in a loader that there are none to spare beside it.
template <class Loader>
inline constexpr bool kIsBulky = Loader::kTiled && sizeof(Loader) > 80;

/// A lane starts to copy the group scales of row `lane / 2` of side `lane % 2`, from its `first` word. Past K, where
/// the codes are zeros, it repeats the last of its `words`.
WOOTZ_DEVICE void copy_group_scales(SharedAddress to, const float* first, int k_block, int words) {
  to += (lane_index() % 2 * kWarpTilePairs + lane_index() / 2) * kVectorBytes;
  for (int i = 0; i < 4; ++i)
    copy_float(to + 4 * i, first + int64_t{min(4 * k_block + i, words - 1)} * swizzled_scales::kPanelRows);
}

/// The token of a tile whose row of x a lane addresses.
template <class Loader>
WOOTZ_DEVICE int addressed_token() {
  return Loader::kInOrder ? lane_index() % 8 : lane_index() / 4;
}

/// Where it begins in that token's K block, in [lines][tokens] swizzled rows from `first_line` on.
template <class Loader>
WOOTZ_DEVICE int x_offset(int first_line, int tokens, int token) {
  constexpr int kApart = 2 * Loader::kXLines + (Loader::kGroupScales ? 2 : 0);
  const int vector = Loader::kInOrder ? lane_index() / 8 : lane_index() % 4 * kApart;
  return swizzled((first_line + vector / 8) * tokens + token, vector % 8);
}

/// Of x, in a lane and a slice of a K block.
template <class Loader>
inline constexpr int kSliceVectors = Loader::kGroupScales ? 1 : Loader::kXLines;

/// Adds a slice of a K block times kTiles tiles of tokens. `x_at(tile of tokens, bits)` is the address of its
/// `x_offset`, with those bits flipped.
///
/// FP8 tensor cores keep few bits of a sum, so its `acc` must start from zero. Or else there is a `promote(tile of
/// tokens, partial sums)`, which scales those and adds them in float32.
template <int kTiles, class Loader, int kAllTiles, class X, class Promote = std::nullptr_t>
WOOTZ_DEVICE void mma_slice(float (&acc)[2][kAllTiles][4], const Loader& weights, int slice, X x_at,
                            Promote promote = {}) {
  constexpr bool kPromotes = Loader::kFp8 && !std::is_null_pointer_v<Promote>;
  constexpr int kVectors = kSliceVectors<Loader>;
  uint4 a[2][2 * kVectors];
  for (int tile = 0; tile < 2; ++tile) weights.fragments(a[tile], tile, slice);
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    // Or ptxas would begin so many sums at once that registers spill.
    if (i > 0 && (kPromotes ? i % 2 == 0 : kIsBulky<Loader> && kTiles > 4)) __syncwarp();
    float partial[2][4] = {};
    auto add = [&](int step, uint32_t b0, uint32_t b1) {
      for (int tile = 0; tile < 2; ++tile) {
        mma<typename Loader::Operand>(kPromotes ? partial[tile] : acc[tile][i], a[tile][step], b0, b1);
      }
    };
    for (int vector = 0; vector < kVectors; ++vector) {
      const uint4 b = Loader::kInOrder ? load_matrices(x_at(i, 4 * slice * kVectorBytes))
                                       : uint4(shared<uint4>(x_at(i, (slice * kVectors + vector) * kVectorBytes)));
      add(2 * vector, b.x, b.y);
      add(2 * vector + 1, b.z, b.w);
    }
    if constexpr (kPromotes) promote(i, partial);
  }
}

/// All the slices of a K block.
template <int kTiles, class Loader, int kAllTiles, class X, class Promote = std::nullptr_t>
WOOTZ_DEVICE void mma_k_block(float (&acc)[2][kAllTiles][4], const Loader& weights, X x_at, Promote promote = {}) {
  constexpr bool kPromotes = Loader::kFp8 && !std::is_null_pointer_v<Promote>;
  constexpr int kSlices = 2 * Loader::kXLines / kSliceVectors<Loader>;
  // Unrolled, ptxas would begin so many partial sums at once that registers spill.
#pragma unroll(kPromotes&& kTiles > 1 ? 1 : kSlices)
  for (int slice = 0; slice < kSlices; ++slice) {
    if ((kSlices > 2 || kIsBulky<Loader>)&&kTiles > 4 && slice > 0)
      __syncwarp();  // Or it would dequantise as far ahead.
    mma_slice<kTiles>(acc, weights, slice, x_at, promote);
  }
}

}  // namespace wootz
