// The weight formats of the small-M kernel: how a warp multiplies a K block in shared memory with `mma`.
//
// A K block is 2 tiles of 8 row pairs; a pair's sides are rows g and g + 8 of the operand. Row-major weights lie as 32
// swizzled rows: all first sides, then all second sides.
//
// With kInOrder each instruction takes the next columns, as `wgmma` does, and in 16 bits gives the same sums.
// Otherwise K is permuted so that lane 4g + t has the t-th quarter of the columns, which is one NVFP4 scale group.
#pragma once

#include "core/view.h"
#include "device/copy.cuh"
#include "device/upcast.cuh"
#include "formats/nvfp4_rows.h"
#include "formats/unpack.cuh"
#include "gemm/small_m/config.h"

namespace wootz {

/// Weights of x's own type.
template <class T>
class DenseFormat {
 public:
  using Operand = T;
  static constexpr bool kPacked = false, kFp8 = sizeof(T) == 1, kInOrder = true;
  static constexpr int kXLines = 1;
  static constexpr float kFactor = 1;  ///< Of the sums, to undo one that the operands have.

  WOOTZ_DEVICE explicit DenseFormat(SharedAddress tile_at) : tile_at_(tile_at) {}

  /// Each two operands go with 16 bytes of x in a lane.
  WOOTZ_DEVICE void operands(uint4 (&a)[2], int tile, int half) const {
    const int lane = lane_index(), row = lane / 8 % 2 * kWarpTilePairs + lane % 8;
    for (int i = 0; i < 2; ++i) {
      a[i] = load_matrices(tile_at_ + swizzled(row, 4 * half + 2 * i + lane / 16) + tile * 8 * kRowBytes);
    }
  }

 private:
  SharedAddress tile_at_;
};

/// FP8 weights for 16-bit activations.
template <class T>
class UpcastFormat {
 public:
  using Operand = T;
  static constexpr bool kPacked = false, kFp8 = true, kInOrder = false;
  static constexpr int kXLines = 2;
  static constexpr float kFactor = kUpcastScale<T>;

  WOOTZ_DEVICE explicit UpcastFormat(SharedAddress tile_at) : tile_at_(tile_at) {}

  WOOTZ_DEVICE void operands(uint4 (&a)[4], int tile, int half) const {
    const SharedAddress at = tile_at_ + swizzled(lane_index() / 4, lane_index() % 4 * 2 + half) + tile * 8 * kRowBytes;
    const uint4 first = shared<uint4>(at), second = shared<uint4>(at + kWarpTilePairs * kRowBytes);
    a[0] = upcast_operand<T>(first.x, second.x), a[1] = upcast_operand<T>(first.y, second.y);
    a[2] = upcast_operand<T>(first.z, second.z), a[3] = upcast_operand<T>(first.w, second.w);
  }

 private:
  SharedAddress tile_at_;
};

template <class T>
class Nvfp4Format {
 public:
  using Operand = T;
  static constexpr bool kPacked = true, kFp8 = false, kInOrder = false;
  static constexpr int kXLines = 1;
  static constexpr float kFactor = nvfp4::kDequantizedScale;

  WOOTZ_DEVICE explicit Nvfp4Format(SharedAddress tile_at) {
    const int own = nvfp4::codes_offset(lane_index() / 4, lane_index() % 4);
    for (int tile = 0; tile < 2; ++tile) codes_[tile] = shared<uint4>(tile_at + own + nvfp4::codes_offset(8 * tile, 0));
    scales_ = shared<uint32_t>(tile_at + offsetof(nvfp4::Tile, scales) + lane_index() * 4);
  }

  WOOTZ_DEVICE void operands(uint4 (&a)[2], int tile, int half) const {
    const uint32_t scales = nvfp4::dequantize_scales<T>(scales_, tile);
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

/// A lane then has a part of every group, and so four times the scales to unpack.
template <class T>
class OrderedNvfp4Format {
 public:
  using Operand = T;
  static constexpr bool kPacked = true, kFp8 = false, kInOrder = true;
  static constexpr int kXLines = 1;
  static constexpr float kFactor = nvfp4::kDequantizedScale;

  WOOTZ_DEVICE explicit OrderedNvfp4Format(SharedAddress tile_at) {
    const int own = nvfp4::codes_offset(lane_index() % 8, lane_index() / 8);
    for (int tile = 0; tile < 2; ++tile) codes_[tile] = load_matrices(tile_at + own + nvfp4::codes_offset(8 * tile, 0));
    scales_ = shared<uint4>(tile_at + offsetof(nvfp4::Tile, scales) + lane_index() / 4 * sizeof(uint4));
  }

  WOOTZ_DEVICE void operands(uint4 (&a)[2], int tile, int half) const {
    a[0] = nvfp4::group_operand<T>(half ? codes_[tile].z : codes_[tile].x, half ? scales_.z : scales_.x, tile);
    a[1] = nvfp4::group_operand<T>(half ? codes_[tile].w : codes_[tile].y, half ? scales_.w : scales_.y, tile);
  }

 private:
  uint4 codes_[2], scales_;
};

/// The layout of nvfp4_rows.h. A lane's quarter of a K block is a line of x, and has a word of `scales` in each row.
///
/// Lane 4g + t takes its groups in the order of their numbers XOR t, against bank conflicts in x.
template <class T>
class Nvfp4RowsFormat {
 public:
  using Operand = T;
  static constexpr bool kPacked = false, kFp8 = false, kInOrder = false;
  static constexpr int kXLines = 4;
  static constexpr float kFactor = kUpcastScale<T>;

  WOOTZ_DEVICE Nvfp4RowsFormat(SharedAddress tile_at, SharedAddress scales) {
    const int t = lane_index() % 4;
    codes_ = tile_at + swizzled(lane_index() / 4, 2 * t + t / 2) + t % 2 * sizeof(uint2);
    for (int i = 0; i < 4; ++i)
      scales_[i] = __byte_perm(shared<uint32_t>(scales + 4 * (i * kWarp + lane_index())), 0, 0x3210 ^ t * 0x1111);
  }

  WOOTZ_DEVICE void operands(uint4 (&a)[2], int tile, int eighth) const {
    const int group = eighth / 2;
    std::array<uint32_t, 4> rows[2];
    for (int side = 0; side < 2; ++side) {
      const uint2 words = shared<uint2>((codes_ ^ group * sizeof(uint2)) + (2 * side + tile) * 8 * kRowBytes);
      const uint32_t scales = upcast_pair<T>(scales_[2 * side + tile], group / 2);
      rows[side] = upcast_e2m1<T>(eighth % 2 ? words.y : words.x);
      for (uint32_t& pair : rows[side])
        pair = group % 2 ? scale_pair<T, 1>(pair, scales) : scale_pair<T, 0>(pair, scales);
    }
    for (int i = 0; i < 2; ++i) a[i] = {rows[0][2 * i], rows[1][2 * i], rows[0][2 * i + 1], rows[1][2 * i + 1]};
  }

 private:
  SharedAddress codes_;
  uint32_t scales_[4];
};

/// Whether a K block's groups have their scales elsewhere in the stage: kGroupScaleBytes, in the order of its rows.
template <class Format>
inline constexpr bool kHasGroupScales = Format::kXLines == 4;

template <class Format>
WOOTZ_DEVICE Format format_at(SharedAddress tile_at, SharedAddress group_scales) {
  if constexpr (kHasGroupScales<Format>) {
    return Format(tile_at, group_scales);
  } else {
    return Format(tile_at);
  }
}

/// A lane starts to copy those of row `lane / 2` of side `lane % 2`, from its `first` word. Past K, where the codes are
/// zeros, it repeats the last of its `words`.
WOOTZ_DEVICE void copy_group_scales(SharedAddress to, const float* first, int tile_at, int words) {
  to += (lane_index() % 2 * kWarpTilePairs + lane_index() / 2) * kVectorBytes;
  for (int i = 0; i < 4; ++i)
    copy_float(to + 4 * i, first + int64_t{min(4 * tile_at + i, words - 1)} * nvfp4::kTileRows);
}

/// Calls `body.operator()<Format>()`. `dtype` is that of x, as it is multiplied.
template <class Body>
void with_format(const WeightSpec& spec, DType dtype, Body body) {
  if (dtype == DType::float8_e4m3) return body.template operator()<DenseFormat<E4M3>>();
  with_16bit_type(dtype, [&]<class T>() {
    if (spec.format == WeightFormat::nvfp4) return body.template operator()<Nvfp4Format<T>>();
    if (spec.format == kNvfp4Rows) return body.template operator()<Nvfp4RowsFormat<T>>();
    if (is_fp8(spec)) return body.template operator()<UpcastFormat<T>>();
    body.template operator()<DenseFormat<T>>();
  });
}

/// Likewise with kInOrder. FP8 has no such format, because `mma.sync` sums it more exactly than `wgmma`.
template <class Body>
void with_ordered_format(const WeightSpec& spec, DType dtype, Body body) {
  with_16bit_type(dtype, [&]<class T>() {
    if (spec.format == WeightFormat::nvfp4) return body.template operator()<OrderedNvfp4Format<T>>();
    body.template operator()<DenseFormat<T>>();
  });
}

/// The token of a tile whose row of x a lane addresses.
template <class Format>
WOOTZ_DEVICE int addressed_token() {
  return Format::kInOrder ? lane_index() % 8 : lane_index() / 4;
}

/// Where it begins in that token's K block, in [lines][tokens] swizzled rows from `first_line` on.
template <class Format>
WOOTZ_DEVICE int x_offset(int first_line, int tokens, int token) {
  constexpr int kApart = 2 * Format::kXLines + (kHasGroupScales<Format> ? 2 : 0);
  const int vector = Format::kInOrder ? lane_index() / 8 : lane_index() % 4 * kApart;
  return swizzled((first_line + vector / 8) * tokens + token, vector % 8);
}

/// Adds a K block's GEMM with kTiles tiles of tokens. `x_at(tile of tokens, bits)` is the address of its `x_offset`,
/// with those bits flipped.
///
/// FP8 tensor cores keep few bits of a sum, so its `acc` must start from zero. Or else there is a
/// `promote(tile of tokens, partial acc)`, which scales those and adds them in float32.
template <int kTiles, class Format, int kAllTiles, class X, class Promote = std::nullptr_t>
WOOTZ_DEVICE void mma_k_block(float (&acc)[2][kAllTiles][4], const Format& weights, X x_at, Promote promote = {}) {
  constexpr bool kPromotes = Format::kFp8 && !std::is_null_pointer_v<Promote>;
  constexpr int kVectors = kHasGroupScales<Format> ? 1 : Format::kXLines;  // Of x, in a lane and a part.
  constexpr int kSlices = 2 * Format::kXLines / kVectors;
  // Unrolled, ptxas would begin so many partial sums at once that registers spill.
#pragma unroll(kPromotes&& kTiles > 1 ? 1 : kSlices)
  for (int slice = 0; slice < kSlices; ++slice) {
    if (kSlices > 2 && kTiles > 4 && slice > 0) __syncwarp();  // Or it would unpack as far ahead.
    uint4 a[2][2 * kVectors];
    for (int tile = 0; tile < 2; ++tile) weights.operands(a[tile], tile, slice);
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      if (kPromotes && i > 0 && i % 2 == 0) __syncwarp();  // Likewise.
      float partial[2][4] = {};
      auto add = [&](int step, uint32_t b0, uint32_t b1) {
        for (int tile = 0; tile < 2; ++tile) {
          mma<typename Format::Operand>(kPromotes ? partial[tile] : acc[tile][i], a[tile][step], b0, b1);
        }
      };
      for (int vector = 0; vector < kVectors; ++vector) {
        const uint4 b = Format::kInOrder ? load_matrices(x_at(i, 4 * slice * kVectorBytes))
                                         : uint4(shared<uint4>(x_at(i, (slice * kVectors + vector) * kVectorBytes)));
        add(2 * vector, b.x, b.y);
        add(2 * vector + 1, b.z, b.w);
      }
      if constexpr (kPromotes) promote(i, partial);
    }
  }
}

}  // namespace wootz
