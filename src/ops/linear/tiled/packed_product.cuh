// The tiled kernel's main loop for NVFP4 weights, which are unpacked in registers.
#pragma once

#include "ops/linear/tiled/product.cuh"
#include "ops/linear/unpack.cuh"

namespace wootz {

/// A warp has a tile of 8 pairs for each slab.
template <class T, TileShape kTile>
class PackedProduct : public TileSums<kTile> {
  static constexpr int kSlabs = kTile.slabs, kDepth = kTile.depth();

 public:
  static constexpr bool kFp8 = false, kBlockScaled = false;
  static constexpr float kFactor = nvfp4::kUnpackedScale;

  WOOTZ_DEVICE PackedProduct(const StageForm& form, int warp)
      : PackedProduct::TileSums(form),
        token(lane_index() % 4 * 2),
        pair(warp * kSlabs * 8 + lane_index() / 4),
        first_tile_(warp * kSlabs) {}

  template <class Release>
  WOOTZ_DEVICE void multiply(const Ring& ring, RingCursor& at, int stages, Release release) {
    this->with_width([&]<int kWidth>(auto& sums) { multiply<kWidth>(sums, ring, at, stages, release); });
  }

  WOOTZ_DEVICE static void join_pairs() {}

  template <bool kAll = false, class Visit>
  WOOTZ_DEVICE void for_each(Visit visit) {
    this->template walk<kAll>([&](int slab, int column, float* sums) {
      for (int i = 0; i < 2; ++i) visit(column + i, 8 * slab, sums[i], sums[i + 2]);
    });
  }

  WOOTZ_DEVICE static int own_sums() { return lane_index() * sizeof(float4); }

  WOOTZ_DEVICE static void add_quad(float (&first)[2], float (&second)[2], SharedAddress from) {
    const float4 quad = shared<float4>(from);
    first[0] += quad.x, first[1] += quad.z, second[0] += quad.y, second[1] += quad.w;
  }

  WOOTZ_DEVICE static Place place(int warp, unsigned quad, int i) {
    return Place(quad / kSlabs * 8 + lane_index() % 4 * 2 + i, (warp * kSlabs + quad % kSlabs) * 8 + lane_index() / 4);
  }

  const int token, pair;

 private:
  /// A stage is two turns, of a chunk or a slab each. One is unpacked while the other is multiplied.
  template <int kWidth, class Release>
  WOOTZ_DEVICE void multiply(float (&sums)[kSlabs][kWidth / 2], const Ring& ring, RingCursor& at, int stages,
                             Release release) {
    static_assert(kSlabs * kDepth == 2);
    const int strip_at = this->form_.weights_offset + kDepth * (first_tile_ / 2) * sizeof(nvfp4::Chunk);
    const int codes_at = strip_at + nvfp4::codes_offset(first_tile_ % 2 * 8 + lane_index() % 8, lane_index() / 8);
    const int scales_at = strip_at + offsetof(nvfp4::Chunk, scales) + lane_index() / 4 * 16;

    uint4 codes, scales;
    auto load = [&](int turn) {
      const SharedAddress chunk = ring.stage(at.slot) + turn % kDepth * sizeof(nvfp4::Chunk);
      if (turn == 0) ring.filled(at.slot).wait(at.parity);
      codes = load_matrices(chunk + codes_at + nvfp4::codes_offset(8 * (turn % kSlabs), 0));
      if (turn < kDepth) scales = shared<uint4>(chunk + scales_at);
    };

    uint4 a[2][kLineSteps];
    auto unpack_turn = [&](int turn) {
      const int tile = kSlabs == 2 ? turn : first_tile_ % 2;
      auto unpack = [&](uint32_t word, uint32_t of_group) { return nvfp4::group_operand<T>(word, of_group, tile); };
      a[turn][0] = unpack(codes.x, scales.x), a[turn][1] = unpack(codes.y, scales.y);
      a[turn][2] = unpack(codes.z, scales.z), a[turn][3] = unpack(codes.w, scales.w);
      for (uint4& step : a[turn]) pin(step.x), pin(step.y), pin(step.z), pin(step.w);
    };
    auto issue = [&](int turn, int slot) {
      const wgmma::Operand x =
          wgmma::Operand(ring.stage(slot)) +
          turn % kDepth * (kTile.lasts() ? this->form_.weights_offset / kDepth : kWidth * kRowBytes);
      wgmma::begin();
#pragma unroll
      for (int step = 0; step < kLineSteps; ++step)
        wgmma::multiply<T>(sums[turn % kSlabs], a[turn][step], x + step * wgmma::kDepthBytes);
      wgmma::commit();
    };

    for (auto& slab : sums) wgmma::hold(slab);
    if constexpr (kTile.lasts() && kTile.least_width < kTile.width) {
      // ptxas would keep the operands of a product that is under way between rounds alive all round the loop over
      // tiles, for every width at once. So here each stage is seen to its end.
      load(0), unpack_turn(0);
#pragma unroll 1
      while (stages-- > 0) {
        const int slot = at.slot;
        load(1), issue(0, slot), unpack_turn(1), issue(1, slot);
        ring.advance(at);
        if (stages > 0) load(0);
        wgmma::wait<1>();
        unpack_turn(0);
        wgmma::wait<0>();
        release(slot);
      }
    } else {
      int previous = -1;
      load(0);
#pragma unroll 1
      while (stages-- > 0) {
        const int slot = at.slot;
#pragma unroll
        for (int turn = 0; turn < 2; ++turn) {
          unpack_turn(turn);
          if (turn == 1) ring.advance(at);
          if (turn == 0 || stages > 0) load(1 - turn);
          issue(turn, slot);
          wgmma::wait<1>();
          if (turn == 0 && previous >= 0) release(previous);
        }
        previous = slot;
      }
      wgmma::wait<0>();
      release(previous);
    }
    for (auto& slab : sums) wgmma::hold(slab);
  }

  const int first_tile_;
};

}  // namespace wootz
