// The main loops of the tiled kernel. A product multiplies a tile's stages, and knows where its sums belong.
#pragma once

#include "device/ring.cuh"
#include "device/wgmma.cuh"
#include "ops/linear/tiled/params.cuh"
#include "ops/linear/unpack.cuh"

namespace wootz {

/// The instructions in a line of 128 bytes.
inline constexpr int kLineSteps = kRowBytes / wgmma::kDepthBytes;

template <int kSlabs, int kSums>
WOOTZ_DEVICE void clear(float (&sums)[kSlabs][kSums]) {
#pragma unroll
  for (int i = 0; i < kSlabs * kSums; ++i) sums[i / kSums][i % kSums] = 0;
}

/// 16-bit or FP8 operands, both read from shared memory. The weight's rows lie there by pairs.
template <class T, int kIndex, bool kScaled = false>
class RowMajorProduct {
 public:
  static constexpr TileShape kShape = kRowMajorShapes[kIndex];
  static constexpr bool kBlockScaled = kScaled;
  static constexpr float kFactor = 1;

  WOOTZ_DEVICE RowMajorProduct(const TiledParams& params, ChunkRange chunks, int warp)
      : p_(params),

        first_chunk_(chunks.first),
        slab_token_(warp / wgmma::kWarps * kSlabs * wgmma::kRows),
        token(slab_token_ + warp % wgmma::kWarps * 16 + lane_index() / 4),
        pair(lane_index() % 4) {}

  /// Starts to load what the next tile needs of the weight. That may come before the dependency wait.
  WOOTZ_DEVICE void approach(Tile tile) {
    first_pair_ = tile.first_pair;
    if constexpr (kScaled) load_row_scales(0);
  }

  /// `release(slot)` hands a stage back.
  template <class Release>
  WOOTZ_DEVICE void multiply(const Ring& ring, RingCursor& at, int stages, Release release) {
    clear(sums_);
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
  static constexpr int kSlabs = kShape.slabs, kSums = kShape.width / 2;
  static constexpr int kUnits = kShape.rows() / kShape.scale_rows();

  /// A warp holds the weight's scales for 32 chunks at a time, one in each lane.
  WOOTZ_DEVICE void load_row_scales(int done) {
    const int chunk = min(first_chunk_ + done + lane_index(), p_.chunks - 1);
    const WeightSpec& spec = p_.epilogue.spec;
    for (int i = 0; i < 2 * kUnits; ++i) {
      const int64_t row = row_of(spec, first_pair_ + i / 2 * (kShape.scale_rows() / 2), i % 2);
      lane_scales_[i] = p_.scales.of_row(min(row, spec.n - 1))[chunk];
    }
  }

  template <bool kAdd>
  WOOTZ_DEVICE void issue(float (&sums)[kSums], SharedAddress stage, int slab) const {
    const wgmma::Operand x = wgmma::Operand(stage) + (slab_token_ + slab * wgmma::kRows) * kRowBytes;
    const wgmma::Operand weights = wgmma::Operand(stage) + p_.plan.weights_offset;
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
    const int x_scales_at = p_.plan.weights_offset + kShape.weight_bytes() + 4 * token;
    float partial[kSums], row_scales[2 * kUnits], x_scales[2 * kSlabs];
    for (float& scale : x_scales) scale = 1;
    SharedAddress stage;
    // A warpgroup has only the other's turn for its additions, so it does all else during its own products.
    auto prepare = [&](int done) {
      stage = ring.stage(at.slot);
      if constexpr (kScaled) {
        for (int i = 0; i < 2 * kUnits; ++i) row_scales[i] = __shfl_sync(~0U, lane_scales_[i], done);
        if (done % kWarp == kWarp - 1 && done + 1 < stages) load_row_scales(done + 1);
      }
      ring.filled(at.slot).wait(at.parity);
      if (!kScaled || !p_.scales.x) return;
      const SharedAddress own = stage + x_scales_at;
      for (int i = 0; i < 2 * kSlabs; ++i) x_scales[i] = shared<float>(own + 4 * (i / 2 * wgmma::kRows + i % 2 * 8));
    };
    prepare(0);
    // Two warpgroups that start together share the tensor cores, and then both leave them idle. So one starts a turn
    // late.
    constexpr bool kStaggered = kShape.whole_sm && kShape.groups == 2;
    if (kStaggered && slab_token_ != 0) await_other_half(2 * wgmma::kThreads);
#pragma unroll 1
    for (int done = 1; done <= stages; ++done) {
      const int slot = at.slot;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        wgmma::hold(partial);
        wgmma::begin();
        issue<false>(partial, stage, slab);
        wgmma::commit();

        float scales[kUnits][4];
        for (int i = 0; kScaled && i < 4 * kUnits; ++i)
          scales[i / 4][i % 4] = x_scales[2 * slab + i / 2 % 2] * row_scales[i / 4 * 2 + i % 2];
        if (slab == kSlabs - 1) {
          ring.advance(at);
          if (done < stages) prepare(done);
        }
        wgmma::wait<0>();
        wgmma::hold(partial);
        if (kStaggered && slab == 0 && done == 1 && slab_token_ == 0) signal_other_half(2 * wgmma::kThreads);
        if (slab == kSlabs - 1) release(slot);
#pragma unroll
        for (int i = 0; i < kSums; ++i)
          sums_[slab][i] += kScaled ? partial[i] * scales[i / (kSums / kUnits)][i % 4] : partial[i];
      }
    }
  }

  float sums_[kSlabs][kSums];
  float lane_scales_[2 * kUnits];
  const TiledParams& p_;
  int first_pair_;
  const int first_chunk_, slab_token_;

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

  WOOTZ_DEVICE PackedProduct(const TiledParams&, ChunkRange, int warp)
      : token(lane_index() % 4 * 2), pair(warp * kSlabs * 8 + lane_index() / 4), first_tile_(warp * kSlabs) {}

  WOOTZ_DEVICE static void approach(Tile) {}

  /// A stage is two turns, of a chunk or a slab each. One is unpacked while the other is multiplied.
  template <class Release>
  WOOTZ_DEVICE void multiply(const Ring& ring, RingCursor& at, int stages, Release release) {
    static_assert(kSlabs * kDepth == 2);
    const int strip_at = kShape.x_bytes() + first_tile_ / 2 * kDepth * sizeof(nvfp4::Chunk);
    const int codes_at = strip_at + nvfp4::codes_offset(first_tile_ % 2 * 8 + lane_index() % 8, lane_index() / 8);
    const int scales_at = strip_at + offsetof(nvfp4::Chunk, scales) + lane_index() / 4 * 16;

    clear(sums_);
    uint4 codes, scales;
    auto load = [&](int turn) {
      const SharedAddress chunk = ring.stage(at.slot) + turn % kDepth * sizeof(nvfp4::Chunk);
      if (turn == 0) ring.filled(at.slot).wait(at.parity);
      codes = load_matrices(chunk + codes_at + nvfp4::codes_offset(8 * (turn % kSlabs), 0));
      if (turn < kDepth) scales = shared<uint4>(chunk + scales_at);
    };

    for (auto& sums : sums_) wgmma::hold(sums);
    int previous = -1;
    load(0);
#pragma unroll 1
    while (stages-- > 0) {
      const int slot = at.slot;
#pragma unroll
      for (int turn = 0; turn < 2; ++turn) {
        const int slab = turn % kSlabs, tile = kSlabs == 2 ? slab : first_tile_ % 2;
        uint4 a[kLineSteps] = {unpack(codes.x, scales.x, tile), unpack(codes.y, scales.y, tile),
                               unpack(codes.z, scales.z, tile), unpack(codes.w, scales.w, tile)};
        for (uint4& step : a) pin(step.x), pin(step.y), pin(step.z), pin(step.w);
        if (turn == 1) ring.advance(at);
        if (turn == 0 || stages > 0) load(1 - turn);

        const wgmma::Operand x = wgmma::Operand(ring.stage(slot)) + turn % kDepth * kShape.tokens() * kRowBytes;
        wgmma::begin();
#pragma unroll
        for (int step = 0; step < kLineSteps; ++step)
          wgmma::multiply<T>(sums_[slab], a[step], x + step * wgmma::kDepthBytes);
        wgmma::commit();
        wgmma::wait<1>();
        if (turn == 0 && previous >= 0) release(previous);
      }
      previous = slot;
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

  float sums_[kSlabs][kSums];
  const int first_tile_;
};

}  // namespace wootz
