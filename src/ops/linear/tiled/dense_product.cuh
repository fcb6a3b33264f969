// The tiled kernel's main loop for 16-bit weights.
#pragma once

#include "ops/linear/tiled/product.cuh"

namespace wootz {

template <class T, TileShape kTile>
class DenseProduct : public RowMajorProduct<T, kTile> {
 public:
  static constexpr bool kBlockScaled = false;

  WOOTZ_DEVICE DenseProduct(const StageForm& form, int warp) : DenseProduct::RowMajorProduct(form, warp) {}

  /// One stage's products stay under way while the next's are issued.
  template <class Release>
  WOOTZ_DEVICE void multiply(const Ring& ring, RingCursor& at, int stages, Release release) {
    this->with_width([&]<int kWidth>(auto& sums) {
      for (auto& slab : sums) wgmma::hold(slab);
      int previous = -1;
#pragma unroll 1
      for (; stages > 0; --stages, ring.advance(at)) {
        ring.filled(at.slot).wait(at.parity);
        wgmma::begin();
#pragma unroll
        for (int slab = 0; slab < this->kSlabs; ++slab) {
          this->template issue<true>(sums[slab], this->stage_at(ring.stage(at.slot)), slab, [] {});
        }
        wgmma::commit();
        wgmma::wait<1>();
        if (previous >= 0) release(previous);
        previous = at.slot;
      }
      wgmma::wait<0>();
      for (auto& slab : sums) wgmma::hold(slab);
      release(previous);
    });
  }
};

}  // namespace wootz
