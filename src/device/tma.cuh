// The tensor memory accelerator (TMA), which needs `feature::bulk_copy`. Addresses, strides and sizes are multiples of
// 16 bytes.
#pragma once

#include <cuda.h>

#include "device/barrier.cuh"
#include "device/copy.cuh"

namespace wootz {

/// True in one lane of a converged warp. Under this test the compiler issues a bulk copy directly, not in a loop.
WOOTZ_DEVICE bool elect() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

/// A converged warp arrives, by one lane unless `all_lanes` do. It costs no branch.
WOOTZ_DEVICE void arrive_as_warp(Barrier barrier, int all_lanes) {
  __syncwarp();
  asm volatile(
      "{ .reg .pred p; elect.sync _|p, 0xffffffff; setp.ne.or.u32 p, %1, 0, p; @p mbarrier.arrive.shared.b64 _, [%0]; }"
      :
      : "r"(barrier.address), "r"(all_lanes)
      : "memory");
}

/// Shows barriers that this thread has initialised to TMA and to the cluster.
WOOTZ_DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

/// Copies name `shared::cta`, because for `shared::cluster` sm_120 gets a test and a call into the driver's code.
WOOTZ_DEVICE void copy_bulk(SharedAddress to, const void* from, int bytes, Barrier barrier, Eviction eviction) {
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               :
               : "r"(to), "l"(from), "r"(bytes), "r"(barrier.address), "l"(static_cast<uint64_t>(eviction))
               : "memory");
}

WOOTZ_DEVICE void store_bulk(void* to, SharedAddress from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
               : "memory");
}

WOOTZ_DEVICE void prefetch_to_l2(const void* from, int bytes, Eviction eviction) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
               :
               : "l"(from), "r"(bytes), "l"(static_cast<uint64_t>(eviction))
               : "memory");
}

/// Lets TMA and `wgmma` see what this thread has stored to shared memory.
WOOTZ_DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// For before TMA overwrites what threads have read. A barrier alone does not wait for their last loads,
/// which another block's stores can hold up for longer than a copy takes.
WOOTZ_DEVICE void reclaim_shared() { publish_shared(); }

/// Waits until this thread's bulk and box stores have read their source.
WOOTZ_DEVICE void await_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/// Copies boxes of a four-dimensional tensor of bytes, with zeros for what lies outside it. It must be a kernel
/// parameter.
///
/// A box is 128 bytes wide. In shared memory it lies at a multiple of 1,024, by default in the order of `swizzled`.
class TmaDescriptor {
 public:
  struct Dimension {
    int64_t extent = 1;
    int64_t stride = 0;  ///< In bytes.
    int64_t box = 1;
  };

  TmaDescriptor() = default;

  /// `outer` is the other three dimensions, innermost first. Unswizzled boxes may have a `box_width` of up to 2,048.
  /// Then `width` is a multiple of 4 bytes, or beyond 1,024 of 8, and a corner counts those along it.
  TmaDescriptor(const void* data, int64_t width, const Dimension (&outer)[3], bool swizzle = true, int box_width = 0);

  WOOTZ_DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(&map_) : "memory"); }

#define WOOTZ_BOX_OPERANDS "l"(&map_), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w)

  WOOTZ_DEVICE void copy(SharedAddress to, int4 corner, Barrier barrier, Eviction eviction) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%5], [%0, {%1, %2, %3, %4}], [%6], %7;"
        :
        : WOOTZ_BOX_OPERANDS, "r"(to), "r"(barrier.address), "l"(static_cast<uint64_t>(eviction))
        : "memory");
  }

  /// To the same place, and on the same barrier, in both blocks of a cluster. Needs `feature::wgmma`'s target.
  WOOTZ_DEVICE void multicast(SharedAddress to, int4 corner, Barrier barrier) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%5], [%0, {%1, %2, %3, %4}], [%6], %7;"
        :
        : WOOTZ_BOX_OPERANDS, "r"(to), "r"(barrier.address), "h"(uint16_t{3})
        : "memory");
  }

  WOOTZ_DEVICE void prefetch_to_l2(int4 corner, Eviction eviction) const {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;"
                 :
                 : WOOTZ_BOX_OPERANDS, "l"(static_cast<uint64_t>(eviction))
                 : "memory");
  }

  /// What lies outside the tensor is dropped.
  WOOTZ_DEVICE void store(SharedAddress from, int4 corner) const {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
                 :
                 : WOOTZ_BOX_OPERANDS, "r"(from)
                 : "memory");
  }

#undef WOOTZ_BOX_OPERANDS

 private:
  CUtensorMap map_;
};

}  // namespace wootz
