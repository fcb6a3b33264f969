// The main loops of the tiled kernel. A product multiplies a tile's stages, and knows where its sums belong.
#pragma once

#include "device/ring.cuh"
#include "device/wgmma.cuh"
#include "ops/linear/tiled/plan.h"
#include "ops/linear/unpack.cuh"

namespace wootz {

/// The instructions in a line of 128 bytes.
inline constexpr int kLineSteps = kRowBytes / wgmma::kDepthBytes;

/// 16-bit or FP8 operands, both read from shared memory. The weight's rows lie there by pairs.
template <class T, int kIndex, bool kScaled = false>
class RowMajorProduct {
 public:
  static constexpr TileShape kShape = kRowMajorShapes[kIndex];
  static constexpr bool kBlockScaled = kScaled;
  static constexpr float kFactor = 1;

  WOOTZ_DEVICE explicit RowMajorProduct(int warp)
      : slab_token_(warp / wgmma::kWarps * kSlabs * wgmma::kRows),
        token(slab_token_ + warp % wgmma::kWarps * 16 + lane_index() / 4),
        pair(lane_index() % 4) {}

  /// `release(slot)` hands a stage back.
  template <class Release>
  WOOTZ_DEVICE void multiply(const Ring& ring, RingCursor& at, int stages, Release release) {
    if constexpr (sizeof(T) == 1) {
      multiply_fp8(ring, at, stages, release);
    } else {
      multiply_16bit(ring, at, stages, release);
    }
  }

  /// Calls `visit(token, pair, first, second)` for this thread's sums, counting from its own `token` and `pair`.
  template <class Visit>
  WOOTZ_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int j = 0; j < kSums / 4; ++j) {
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i) {
        float* sums = sums_[i / 2] + 4 * j + i % 2 * 2;
        visit(i / 2 * wgmma::kRows + i % 2 * 8, 4 * j, sums[0], sums[1]);
      }
    }
  }

 private:
  static constexpr int kSlabs = kShape.slabs, kSums = kShape.width / 2, kStrips = kShape.strips();
  static constexpr int kWeightsAt = kShape.x_bytes(), kScalesAt = kWeightsAt + kShape.weight_bytes();

  template <bool kAdd>
  WOOTZ_DEVICE void issue(float (&sums)[kSums], SharedAddress stage, int slab) const {
    const wgmma::Operand x = wgmma::Operand(stage) + (slab_token_ + slab * wgmma::kRows) * kRowBytes;
    const wgmma::Operand weights = wgmma::Operand(stage) + kWeightsAt;
    wgmma::multiply<T, kAdd>(sums, x, weights);
#pragma unroll
    for (int at = wgmma::kDepthBytes; at < kRowBytes; at += wgmma::kDepthBytes)
      wgmma::multiply<T>(sums, x + at, weights + at);
  }

  /// One stage's products stay under way while the next's are issued.
  template <class Release>
  WOOTZ_DEVICE void multiply_16bit(const Ring& ring, RingCursor& at, int stages, Release release) {
    for (auto& sums : sums_) wgmma::hold(sums);
    int previous = -1;
#pragma unroll 1
    for (; stages > 0; --stages, ring.advance(at)) {
      ring.filled(at.slot).wait(at.parity);
      wgmma::begin();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) issue<true>(sums_[slab], ring.stage(at.slot), slab);
      wgmma::commit();
      wgmma::wait<1>();
      if (previous >= 0) release(previous);
      previous = at.slot;
    }
    wgmma::wait<0>();
    for (auto& sums : sums_) wgmma::hold(sums);
    release(previous);
  }

  /// The tensor cores keep about 14 bits of an FP8 sum, so each chunk's is added to a float32 one, and scaled on the
  /// way. Meanwhile they serve another warpgroup.
  template <class Release>
  WOOTZ_DEVICE void multiply_fp8(const Ring& ring, RingCursor& at, int stages, Release release) {
    float partial[kSums];
#pragma unroll 1
    for (; stages > 0; --stages, ring.advance(at)) {
      const SharedAddress stage = ring.stage(at.slot);
      ring.filled(at.slot).wait(at.parity);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        wgmma::hold(partial);
        wgmma::begin();
        issue<false>(partial, stage, slab);
        wgmma::commit();

        float scales[kStrips][4];
        for (int i = 0; kScaled && i < 2 * kStrips; ++i) {
          const float x = shared<float>(stage + kScalesAt + 4 * (token + slab * wgmma::kRows + i % 2 * 8));
          const float2 sides = shared<float2>(stage + kScalesAt + 4 * kShape.tokens() + i / 2 * 8);
          scales[i / 2][i % 2 * 2] = x * sides.x, scales[i / 2][i % 2 * 2 + 1] = x * sides.y;
        }
        wgmma::wait<0>();
        wgmma::hold(partial);
        if (slab == kSlabs - 1) release(at.slot);
#pragma unroll
        for (int i = 0; i < kSums; ++i) sums_[slab][i] += kScaled ? partial[i] * scales[i / 16][i % 4] : partial[i];
      }
    }
  }

  float sums_[kSlabs][kSums] = {};
  const int slab_token_;

 public:
  const int token, pair;
};

/// NVFP4 weights, unpacked in registers. A warp has a tile of 8 pairs for each slab.
template <class T, int kIndex>
class PackedProduct {
 public:
  static constexpr TileShape kShape = kPackedShapes[kIndex];
  static constexpr bool kBlockScaled = false;
  static constexpr float kFactor = nvfp4::kUnpackedScale;

  WOOTZ_DEVICE explicit PackedProduct(int warp)
      : token(lane_index() % 4 * 2), pair(warp * kSlabs * 8 + lane_index() / 4), first_tile_(warp * kSlabs) {}

  /// A stage is two turns, of a chunk or a slab each. One is unpacked while the other is multiplied.
  template <class Release>
  WOOTZ_DEVICE void multiply(const Ring& ring, RingCursor& at, int stages, Release release) {
    static_assert(kSlabs * kDepth == 2);
    const int strip_at = kShape.x_bytes() + first_tile_ / 2 * kDepth * sizeof(nvfp4::Chunk);
    const int codes_at = strip_at + nvfp4::codes_offset(first_tile_ % 2 * 8 + lane_index() % 8, lane_index() / 8);
    const int scales_at = strip_at + offsetof(nvfp4::Chunk, scales) + lane_index() / 4 * 16;

    for (auto& sums : sums_) wgmma::hold(sums);
    int previous = -1;
#pragma unroll 1
    for (; stages > 0; --stages, ring.advance(at)) {
      const SharedAddress stage = ring.stage(at.slot);
      ring.filled(at.slot).wait(at.parity);
#pragma unroll
      for (int turn = 0; turn < 2; ++turn) {
        const int slab = turn % kSlabs, chunk = turn % kDepth, chunk_at = chunk * sizeof(nvfp4::Chunk);
        const uint4 codes = load_matrices(stage + codes_at + chunk_at + nvfp4::codes_offset(8 * slab, 0));
        const uint4 scales = shared<uint4>(stage + scales_at + chunk_at);
        const int tile = kSlabs == 2 ? slab : first_tile_ % 2;
        uint4 a[kLineSteps] = {unpack(codes.x, scales.x, tile), unpack(codes.y, scales.y, tile),
                               unpack(codes.z, scales.z, tile), unpack(codes.w, scales.w, tile)};
        for (uint4& step : a) pin(step.x), pin(step.y), pin(step.z), pin(step.w);

        const wgmma::Operand x = wgmma::Operand(stage) + chunk * kShape.tokens() * kRowBytes;
        wgmma::begin();
#pragma unroll
        for (int step = 0; step < kLineSteps; ++step)
          wgmma::multiply<T>(sums_[slab], a[step], x + step * wgmma::kDepthBytes);
        wgmma::commit();
        wgmma::wait<1>();
        if (turn == 0 && previous >= 0) release(previous);
      }
      previous = at.slot;
    }
    wgmma::wait<0>();
    for (auto& sums : sums_) wgmma::hold(sums);
    release(previous);
  }

  template <class Visit>
  WOOTZ_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        float* sums = sums_[slab] + i / 2 * 4 + i % 2;
        visit(i / 2 * 8 + i % 2, 8 * slab, sums[0], sums[2]);
      }
    }
  }

  const int token, pair;

 private:
  static constexpr int kSlabs = kShape.slabs, kDepth = kShape.depth(), kSums = kShape.width / 2;

  /// A scale group is one instruction's depth, and word t of a pair has just what lane 4g + t must hold.
  WOOTZ_DEVICE static uint4 unpack(uint32_t word, uint32_t packed_scales, int tile) {
    const uint32_t scales = nvfp4::unpack_scales<T>(packed_scales, tile);
    return {nvfp4::scaled_field<T, 0>(word, 0, scales), nvfp4::scaled_field<T, 1>(word, 0, scales),
            nvfp4::scaled_field<T, 0>(word, 1, scales), nvfp4::scaled_field<T, 1>(word, 1, scales)};
  }

  float sums_[kSlabs][kSums] = {};
  const int first_tile_;
};

}  // namespace wootz
