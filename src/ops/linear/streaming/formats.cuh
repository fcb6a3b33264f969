// The weight formats of the streaming kernel: how a warp multiplies a chunk in shared memory with `mma`.
//
// A chunk is 2 tiles of 8 row pairs; a pair's sides are rows g and g + 8 of the operand. K is permuted so that lane
// 4g + t has the t-th quarter of the columns. That is one NVFP4 scale group, and x comes in loads of 16 bytes.
#pragma once

#include "core/view.h"
#include "device/widen.cuh"
#include "ops/linear/streaming/tiling.h"
#include "ops/linear/unpack.cuh"

namespace wootz {

/// Where a lane finds a half of its quarter, in swizzled rows.
WOOTZ_DEVICE int operand_offset(int row, int half) { return swizzled(row, lane_index() % 4 * 2 + half); }

/// Weights that are multiplied as they are stored. A chunk is 32 swizzled rows: all first sides, then all second sides.
template <class T>
class DenseFormat {
 public:
  using Operand = T;
  static constexpr bool kPacked = false, kFp8 = sizeof(T) == 1;
  static constexpr int kXLines = 1;
  static constexpr float kFactor = 1;  ///< Of the sums, to undo one that the operands have.

  WOOTZ_DEVICE explicit DenseFormat(SharedAddress chunk) : chunk_(chunk) {}

  /// Each two operands go with 16 bytes of x.
  WOOTZ_DEVICE void operands(uint4 (&a)[2], int tile, int half) const {
    const SharedAddress at = chunk_ + operand_offset(lane_index() / 4, half) + tile * 8 * kRowBytes;
    const uint4 first = shared<uint4>(at), second = shared<uint4>(at + kStripPairs * kRowBytes);
    a[0] = {first.x, second.x, first.y, second.y};
    a[1] = {first.z, second.z, first.w, second.w};
  }

 private:
  SharedAddress chunk_;
};

/// FP8 weights for 16-bit activations.
template <class T>
class WidenedFormat {
 public:
  using Operand = T;
  static constexpr bool kPacked = false, kFp8 = true;
  static constexpr int kXLines = 2;
  static constexpr float kFactor = kWidenedScale<T>;

  WOOTZ_DEVICE explicit WidenedFormat(SharedAddress chunk) : bytes_(chunk) {}

  WOOTZ_DEVICE void operands(uint4 (&a)[4], int tile, int half) const {
    uint4 narrow[2];
    bytes_.operands(narrow, tile, half);
    for (int i = 0; i < 2; ++i) {
      a[2 * i] = widen_operand<T>(narrow[i].x, narrow[i].y);
      a[2 * i + 1] = widen_operand<T>(narrow[i].z, narrow[i].w);
    }
  }

 private:
  DenseFormat<E4M3> bytes_;
};

template <class T>
class Nvfp4Format {
 public:
  using Operand = T;
  static constexpr bool kPacked = true, kFp8 = false;
  static constexpr int kXLines = 1;
  static constexpr float kFactor = nvfp4::kUnpackedScale;

  WOOTZ_DEVICE explicit Nvfp4Format(SharedAddress chunk) {
    const int own = nvfp4::codes_offset(lane_index() / 4, lane_index() % 4);
    for (int tile = 0; tile < 2; ++tile) codes_[tile] = shared<uint4>(chunk + own + nvfp4::codes_offset(8 * tile, 0));
    scales_ = shared<uint32_t>(chunk + offsetof(nvfp4::Chunk, scales) + lane_index() * 4);
  }

  WOOTZ_DEVICE void operands(uint4 (&a)[2], int tile, int half) const {
    const uint32_t scales = nvfp4::unpack_scales<T>(scales_, tile);
    auto first = [&](uint32_t word) { return nvfp4::scaled_field<T, 0>(word, half, scales); };
    auto second = [&](uint32_t word) { return nvfp4::scaled_field<T, 1>(word, half, scales); };
    const uint4 words = codes_[tile];
    a[0] = {first(words.x), second(words.x), first(words.y), second(words.y)};
    a[1] = {first(words.z), second(words.z), first(words.w), second(words.w)};
  }

 private:
  uint4 codes_[2];
  uint32_t scales_;
};

/// Calls `body.operator()<Format>()`. `dtype` is that of x, as it is multiplied.
template <class Body>
void with_format(const WeightSpec& spec, DType dtype, Body body) {
  if (dtype == DType::float8_e4m3) return body.template operator()<DenseFormat<E4M3>>();
  with_16bit_type(dtype, [&]<class T>() {
    if (spec.format == WeightFormat::nvfp4) return body.template operator()<Nvfp4Format<T>>();
    if (is_fp8(spec)) return body.template operator()<WidenedFormat<T>>();
    body.template operator()<DenseFormat<T>>();
  });
}

/// Where a lane finds its quarter of a token's chunk, in [lines][tokens] swizzled rows from `first_line` on.
template <class Format>
WOOTZ_DEVICE int x_offset(int first_line, int tokens, int token) {
  const int piece = lane_index() % 4 * 2 * Format::kXLines;
  return swizzled((first_line + piece / 8) * tokens + token, piece % 8);
}

/// Adds a chunk's product with kTiles tiles of tokens, which lie at `x_offset`s from `x`.
///
/// FP8 tensor cores keep few bits of a sum, so those go to `promote(tile of tokens, partial sums)`, to be scaled and
/// added in float32.
template <class Format, int kAllTiles, int kTiles, class Promote>
WOOTZ_DEVICE void multiply_chunk(float (&sums)[2][kAllTiles][4], const Format& weights, SharedAddress x,
                                 const int (&x_at)[kTiles], Promote promote) {
  constexpr int kXLines = Format::kXLines;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint4 a[2][2 * kXLines];
    for (int tile = 0; tile < 2; ++tile) weights.operands(a[tile], tile, half);
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      float partial[2][4] = {};
      auto add = [&](int step, uint32_t b0, uint32_t b1) {
        for (int tile = 0; tile < 2; ++tile) {
          mma<typename Format::Operand>(Format::kFp8 ? partial[tile] : sums[tile][i], a[tile][step], b0, b1);
        }
      };
      for (int piece = 0; piece < kXLines; ++piece) {
        const uint4 b = shared<uint4>(x + (x_at[i] ^ (half * kXLines + piece) * kPieceBytes));
        add(2 * piece, b.x, b.y);
        add(2 * piece + 1, b.z, b.w);
      }
      if constexpr (Format::kFp8) promote(i, partial);
    }
  }
}

}  // namespace wootz
