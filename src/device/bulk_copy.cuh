// The copy engine (TMA), which needs `feature::bulk_copy`. Addresses, strides and sizes are multiples of 16 bytes.
#pragma once

#include <cuda.h>

#include "device/barrier.cuh"

namespace wootz {

/// True in one lane of a converged warp. Under this test the compiler issues a bulk copy directly, not in a loop.
WOOTZ_DEVICE bool elect() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

/// Shows barriers that this thread has initialised to the copy engine and to the cluster.
WOOTZ_DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

/// How soon L2 may drop what a copy reads. The values are those that `createpolicy.fractional` gives.
enum class Eviction : uint64_t {
  normal = 0x1000000000000000,
  first = 0x12F0000000000000,  ///< For data that is read once.
};

WOOTZ_DEVICE void copy_bulk(SharedAddress to, const void* from, int bytes, Barrier barrier, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      :
      : "r"(to), "l"(from), "r"(bytes), "r"(barrier.address), "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

WOOTZ_DEVICE void prefetch_to_l2(const void* from, int bytes, Eviction eviction) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
               :
               : "l"(from), "r"(bytes), "l"(static_cast<uint64_t>(eviction))
               : "memory");
}

/// Copies boxes of a 16-bit tensor whose innermost dimension is 128 bytes, with zeros for what lies outside it.
///
/// A box lands as rows of 128 bytes at a multiple of 1,024, in the order of `swizzled`. It must be a kernel parameter.
class TensorMap {
 public:
  struct Dimension {
    int64_t extent;
    int64_t stride;  ///< In elements.
    int64_t box;
  };

  /// The three outer dimensions, innermost first.
  TensorMap(const void* data, const Dimension (&dimensions)[3]);

  WOOTZ_DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(&map_) : "memory"); }

  WOOTZ_DEVICE void copy(SharedAddress to, int3 corner, Barrier barrier, Eviction eviction) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
        :
        : "r"(to), "l"(&map_), "r"(0), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(barrier.address),
          "l"(static_cast<uint64_t>(eviction))
        : "memory");
  }

 private:
  CUtensorMap map_;
};

}  // namespace wootz
