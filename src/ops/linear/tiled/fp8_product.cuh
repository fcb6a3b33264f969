// The tiled kernel's main loop for FP8.
//
// The tensor cores keep about 14 bits of an FP8 sum, so each chunk's is added to a float32 one, and scaled on the way.
// Meanwhile they serve another warpgroup, or this one's next chunk if there are registers for it.
#pragma once

#include "ops/linear/tiled/product.cuh"

namespace wootz {

template <TileShape kTile, bool kScaled>
class Fp8Product : public RowMajorProduct<E4M3, kTile> {
  static constexpr bool kSwapped = kTile.swapped();
  static constexpr int kUnitRows = kTile.unit_rows(), kUnits = kTile.units(), kWeightBytes = kTile.weight_bytes();
  /// A slab that is too wide for the registers to hold its partial sums takes two turns.
  static constexpr int kHalves = kTile.width > 192 ? 2 : 1;

 public:
  static constexpr bool kBlockScaled = kScaled;

  WOOTZ_DEVICE Fp8Product(const StageForm& form, int warp) : Fp8Product::RowMajorProduct(form, warp) {
    const unsigned row = this->own_row_;
    own_scale_ = kSwapped ? row / kUnitRows * 8 + row % 2 * 4 : kRowScaleBytes + 4 * (form.first_scale + row);
    if constexpr (kScaled) pin(own_scale_);
  }

  template <class Release>
  WOOTZ_DEVICE void multiply(const Ring& ring, RingCursor& at, int stages, Release release) {
    this->with_width([&]<int kWidth>(auto& sums) {
      if constexpr (!kTile.whole_sm() && kSwapped && fits<kWidth>(2)) {
        overlap<kWidth, 4>(sums[0], ring, at, stages, release);
        overlap<kWidth, 2>(sums[0], ring, at, stages, release);
      }
      alternate<kWidth>(sums, ring, at, stages, release);
    });
  }

 private:
  using Stage = typename Fp8Product::RowMajorProduct::Stage;

  /// Whether the registers hold so many turns with their scales.
  template <int kWidth>
  static constexpr bool fits(int turns) {
    return kTile.slabs * kWidth / 2 + turns * (kWidth / 2 + (kScaled ? kWidth / 4 : 0)) + 24 <= kTile.registers();
  }

  /// The product of one slab, or of a half of it, with one chunk.
  template <int kWidth>
  class Turn {
    static constexpr bool kEarlyScales = !kSwapped || fits<kWidth>(1);

   public:
    WOOTZ_DEVICE explicit Turn(Fp8Product& product) : product_(product) {}

    template <class Meanwhile>
    WOOTZ_DEVICE void start(Stage stage, int slab, int half, Meanwhile meanwhile) {
      stage.across = stage.across + half * kWidth * kRowBytes;
      scales_at_ = stage.address + product_.form_.weights_offset + kWeightBytes;
      wgmma::hold(partial_);
      wgmma::begin();
      Fp8Product::template issue<false>(partial_, stage, slab, [&] {
        if (kScaled && half == 0) load_scales(slab);
        meanwhile();
      });
      wgmma::commit();
    }

    /// Once the product has ended. `release` is called as soon as the stage is no longer needed.
    template <class Release>
    WOOTZ_DEVICE void finish(float (&sums)[kHalves * kWidth / 2], int slab, int half, Release release) {
      wgmma::hold(partial_);
      if (kEarlyScales) release();
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        if (kScaled && !kEarlyScales && i % 4 == 0) load_token_scales(i / 4);
        const int sum = half * kWidth / 2 + i;
        sums[sum] += kScaled ? partial_[i] * scale_of(slab, sum) : partial_[i];
      }
      if (!kEarlyScales) release();
    }

   private:
    WOOTZ_DEVICE void load_scales(int slab) {
      if constexpr (kSwapped) {
        row_scales_[0] = shared<float>(scales_at_ + product_.own_scale_ + slab * kSlabRows / kUnitRows * 8);
#pragma unroll
        for (int i = 0; kEarlyScales && i < kWidth / 8; ++i) load_token_scales(i);
      } else {
        if (slab > 0) return;
#pragma unroll
        for (int i = 0; i < 2 * kTile.slabs; ++i) {
          x_scales_[i] = shared<float>(scales_at_ + product_.own_scale_ + 4 * (i / 2 * kSlabRows + i % 2 * 8));
        }
#pragma unroll
        for (int unit = 0; unit < kUnits; ++unit) load_two(row_scales_ + 2 * unit, scales_at_ + unit * 8);
      }
    }

    WOOTZ_DEVICE void load_token_scales(int eight) {
      load_two(x_scales_ + 2 * eight, scales_at_ + kRowScaleBytes + 4 * (8 * eight + lane_index() % 4 * 2));
    }

    WOOTZ_DEVICE float scale_of(int slab, int sum) const {
      if constexpr (kSwapped) return x_scales_[sum / 4 * 2 + sum % 2] * row_scales_[0];
      return x_scales_[2 * slab + sum / 2 % 2] * row_scales_[2 * sum / kUnitRows * 2 + sum % 2];
    }

    Fp8Product& product_;
    SharedAddress scales_at_;
    float partial_[kWidth / 2], x_scales_[kWidth / 4], row_scales_[2 * kUnits];
  };

  /// Adds one stage's product while the next's is under way, for as many whole batches as there are. ptxas would
  /// serialise a product that stays under way from one round of a loop to the next.
  template <int kWidth, int kBatch, class Release>
  WOOTZ_DEVICE void overlap(float (&sums)[kWidth / 2], const Ring& ring, RingCursor& at, int& stages, Release release) {
    Turn<kWidth> turns[2] = {Turn<kWidth>(*this), Turn<kWidth>(*this)};
    int slots[2];
    auto start = [&](int i) {
      ring.filled(slots[i] = at.slot).wait(at.parity);
      turns[i].start(this->stage_at(ring.stage(at.slot)), 0, 0, [&] { ring.advance(at); });
    };
    auto finish = [&](int i) { turns[i].finish(sums, 0, 0, [&] { release(slots[i]); }); };

#pragma unroll 1
    for (; stages >= kBatch; stages -= kBatch) {
      start(0);
#pragma unroll
      for (int i = 1; i < kBatch; ++i) start(i % 2), wgmma::wait<1>(), finish(1 - i % 2);
      wgmma::wait<0>(), finish(1);
    }
  }

  template <int kWidth, class Release>
  WOOTZ_DEVICE void alternate(float (&sums)[kTile.slabs][kWidth / 2], const Ring& ring, RingCursor& at, int stages,
                              Release release) {
    // Two warpgroups that start together share the tensor cores, and then both leave them idle. So one starts late.
    const bool staggered = kTile.whole_sm() && kTile.groups == 2 && (kSwapped || this->form_.tokens > kSlabRows);
    bool leads = staggered && this->group_row_ == 0;
    if (staggered && !leads) sync_some<2>(2 * wgmma::kThreads);

    Turn<kWidth / kHalves> turn(*this);
    Stage next = this->stage_at(ring.stage(at.slot));
    bool filled = false;
#pragma unroll 1
    for (; stages > 0; --stages) {
      const int slot = at.slot;
      const Stage stage = next;
      if (!filled) ring.filled(slot).wait(at.parity);
#pragma unroll
      for (int i = 0; i < kTile.slabs * kHalves; ++i) {
        const int slab = i / kHalves, half = i % kHalves;
        const bool last = i == kTile.slabs * kHalves - 1;
        // A warpgroup has only the other's turn for its additions, so it does all else during its own products.
        turn.start(stage, slab, half, [&] {
          if (i > 0) return;
          ring.advance(at);
          next = this->stage_at(ring.stage(at.slot));
          pin(next.address), next.slabs.pin(), next.across.pin();
        });
        if (last) filled = ring.filled(at.slot).has_ended(at.parity);
        wgmma::wait<0>();
        if (i == 0 && leads) sync_some<2>(2 * wgmma::kThreads), leads = false;
        turn.finish(sums[slab], slab, half, [&] {
          if (last) release(slot);
        });
      }
    }
  }

  int own_scale_;  ///< Where the scale of this thread's row of the first slab lies.
};

}  // namespace wootz
