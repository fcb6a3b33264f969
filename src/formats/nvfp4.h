// The packed form of an NVFP4 weight for 16-bit activations: 8 weights become `mma` operands in 12 instructions.
//
// Warp tiles and K blocks are padded with zeros. The buffer holds K block[warp tiles][K blocks], then a float scale for
// each row.
#pragma once

#include <array>

#include "core/numbers.h"
#include "formats/format.h"

namespace wootz::nvfp4 {

struct Tile {
  /// [pair][place_of(pair, group)][i] has four fields. Field 2 * half + side holds the group's columns 8 * half + 2i
  /// and the next.
  uint32_t codes[kWarpTilePairs][4][4];
  /// [pair % 8][group] has four scales, one for each side of the pairs in tile 0 and tile 1 (pair / 8).
  uint32_t scales[8][4];
};
static_assert(sizeof(Tile) == 2 * kWarpTilePairs * kBlockK * 9 / 16);

/// For TMA.
inline constexpr int kTileLines = sizeof(Tile) / kRowBytes;

/// Groups are shuffled so that both a pair's four groups and one group of eight pairs load without bank conflicts.
WOOTZ_INLINE constexpr int place_of(int pair, int group) { return group ^ (pair / 2 % 4); }

WOOTZ_INLINE constexpr int codes_offset(int pair, int group) { return (4 * pair + place_of(pair, group)) * 16; }

WOOTZ_INLINE int64_t row_scales_offset(const WeightSpec& spec) {
  return warp_tiles_of(spec) * k_blocks_of(spec) * static_cast<int64_t>(sizeof(Tile));
}

inline float* row_scales(const Tensor& packed, const WeightSpec& spec) {
  return reinterpret_cast<float*>(static_cast<char*>(packed.data) + row_scales_offset(spec));
}

/// Unpacked and scaled, a weight is its value divided by this; any less and the largest scales would overflow.
inline constexpr float kDequantizedScale = 128;

WOOTZ_INLINE constexpr uint32_t rotate_right(uint32_t word, int bits) { return word >> bits | word << (-bits & 31); }

/// A field as two bfloat16: an E2M1 code with its sign at bit 15 and the rest at bits 8-6 is its value times 2^-126.
///
/// Three fields keep that pattern and need only rotating. The fourth has the bits left over (4, 3, 1 and 0), which one
/// multiplication moves into place without a carry.
WOOTZ_INLINE constexpr uint32_t dequantize_field(uint32_t word, int field) {
  constexpr uint32_t kPattern = 0x81C081C0;
  return (field < 3 ? rotate_right(word, 3 * field) : (word & 0x001B001B) * 0x1084) & kPattern;
}

/// The bits of a word whose `field` has these two codes.
WOOTZ_INLINE constexpr uint32_t pack_field(uint32_t even, uint32_t odd, int field) {
  const uint32_t codes = even | odd << 16;
  if (field == 3) return (codes & 0x80008) | (codes & 0x10001) << 4 | (codes & 0x60006) >> 1;
  return rotate_right((codes & 0x80008) << 12 | (codes & 0x70007) << 6, -3 * field & 31);
}

/// A scale's magnitude is kept as bits 14-7 of the float16 that is 128 times as large. That makes subnormal scales
/// normal, so all unpack by a rotation and a mask. Its sign, or its being zero, is moved into the codes.
WOOTZ_INLINE uint32_t pack_scale(float magnitude, int tile, int side) {
  const uint32_t byte = Float16(magnitude * kDequantizedScale).bits >> 7 & 0xFF;
  return rotate_right(byte << (16 * side + 8 * tile), 28);
}

/// The scales of both sides in `tile`, as two T that also undo `dequantize_field`'s factor, up to kDequantizedScale.
template <class T>
WOOTZ_INLINE constexpr uint32_t dequantize_scales(uint32_t word, int tile) {
  if constexpr (std::is_same_v<T, Float16>) {
    return rotate_right(word, (8 * tile - 3) & 31) & 0x7F807F80;
  } else {
    return (rotate_right(word, 8 * tile) & 0x0FF00FF0) | 0x70007000;
  }
}

/// Writes one row's 64 values of a K block, without the row's scale. The loops are shaped for the CPU's vectors.
template <int kSide>
WOOTZ_INLINE void dequantize_row(float* values, const Tile& k_block, int pair) {
  uint32_t fields[4][2][4];
  for (int group = 0; group < 4; ++group) {
    for (int i = 0; i < 4; ++i)
      fields[group][0][i] = dequantize_field(k_block.codes[pair][place_of(pair, group)][i], kSide);
    for (int i = 0; i < 4; ++i)
      fields[group][1][i] = dequantize_field(k_block.codes[pair][place_of(pair, group)][i], 2 + kSide);
  }
  const auto codes = bit_cast<std::array<uint16_t, kBlockK>>(fields);
  for (int group = 0; group < 4; ++group) {
    const uint32_t scales = dequantize_scales<BFloat16>(k_block.scales[pair % 8][group], pair / 8);
    const float scale = float(bit_cast<BFloat16>(static_cast<uint16_t>(scales >> 16 * kSide))) * 0x1p-119f;
#ifndef __CUDACC__
#pragma GCC unroll 1
#endif
    for (int i = group * kNvfp4Group; i < (group + 1) * kNvfp4Group; ++i) {
      // Through integers, because CPUs multiply subnormals slowly.
      constexpr int32_t kHalf = 126 << 23;
      const int32_t bits = (codes[i] & 0x1C0) << 16, magnitude = bits < 1 << 23 ? (bits ? kHalf : 0) : bits + kHalf;
      values[i] = with_sign(bit_cast<float>(magnitude), codes[i] >> 15) * scale;
    }
  }
}

}  // namespace wootz::nvfp4
