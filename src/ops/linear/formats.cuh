// The weight formats of the streaming kernel: how a warp turns a chunk in shared memory into `mma` operands.
//
// A chunk is 2 tiles of 8 row pairs by 64 columns; a pair's sides are rows g and g + 8 of the operand. K is permuted
// so that lane 4g + t has columns 16t to 16t + 15: one scale group, and for each `half` one 16-byte load of x.
#pragma once

#include "device/mma.cuh"
#include "ops/linear/tiling.h"

namespace wootz {

/// Where a lane finds a half of its columns, in rows of 16-bit values.
WOOTZ_DEVICE int operand_offset(int row, int half) { return swizzled(row, lane_index() % 4 * 2 + half); }

/// 16-bit weights. A chunk is 32 swizzled rows: all first sides, then all second sides.
template <class T>
class DenseFormat {
 public:
  using Value = T;
  static constexpr bool kQuantized = false;

  WOOTZ_DEVICE explicit DenseFormat(SharedAddress chunk) : chunk_(chunk) {}

  WOOTZ_DEVICE void operands(uint4 (&a)[2], int tile, int half) const {
    const SharedAddress at = chunk_ + operand_offset(lane_index() / 4, half) + tile * 8 * kRowBytes;
    const uint4 first = shared<uint4>(at), second = shared<uint4>(at + kStripPairs * kRowBytes);
    a[0] = {first.x, second.x, first.y, second.y};
    a[1] = {first.z, second.z, first.w, second.w};
  }

 private:
  SharedAddress chunk_;
};

template <class T>
class Nvfp4Format {
 public:
  using Value = T;
  static constexpr bool kQuantized = true;

  WOOTZ_DEVICE explicit Nvfp4Format(SharedAddress chunk) {
    for (int tile = 0; tile < 2; ++tile) codes_[tile] = shared<uint4>(chunk + (tile * kWarp + lane_index()) * 16);
    scales_ = shared<uint32_t>(chunk + offsetof(nvfp4::Chunk, scales) + lane_index() * 4);
  }

  WOOTZ_DEVICE void operands(uint4 (&a)[2], int tile, int half) const {
    const uint32_t scales = nvfp4::unpack_scales<T>(scales_, tile);
    auto first = [&](uint32_t word) { return scale_pair<T, 0>(unpack(word, 2 * half), scales); };
    auto second = [&](uint32_t word) { return scale_pair<T, 1>(unpack(word, 2 * half + 1), scales); };
    const uint4 words = codes_[tile];
    a[0] = {first(words.x), second(words.x), first(words.y), second(words.y)};
    a[1] = {first(words.z), second(words.z), first(words.w), second(words.w)};
  }

 private:
  WOOTZ_DEVICE static uint32_t unpack(uint32_t word, int field) {
    const uint32_t pair = nvfp4::unpack_field(word, field);
    // float16's exponent ends three bits higher, and the codes are then their values times 2^-14.
    return kIsFloat16<T> ? (pair & 0x80008000) | (pair << 3 & 0x0E000E00) : pair;
  }

  uint4 codes_[2];
  uint32_t scales_;
};

}  // namespace wootz
