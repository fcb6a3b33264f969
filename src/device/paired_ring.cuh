// The rings of two blocks of a cluster, which may fill each other's stages. Needs `feature::clusters`.
#pragma once

#include "device/cluster.cuh"
#include "device/ring.cuh"

namespace wootz {

/// Hands a stage back for a consumer's warp. If the block is `paired`, a stage is free once both have drained it.
class StageRelease {
 public:
  WOOTZ_DEVICE StageRelease(const Ring& ring, bool paired)
      : ring_(ring),
        paired_(paired),
        elsewhere_(paired ? cluster::remote(ring.stage(0), 1 - blockIdx.x % 2) - ring.stage(0) : 0) {}

  WOOTZ_DEVICE void operator()(int slot) const {
    ring_.hand_back(slot);
    if (paired_ && ring_.drains()) cluster::signal(ring_.drained(slot).address + elsewhere_);
  }

  /// Before the warp exits, because the other block may still signal this one.
  WOOTZ_DEVICE void finish() const {
    __syncwarp();
    if (paired_) cluster::arrive(), cluster::wait();
  }

 private:
  const Ring& ring_;
  const bool paired_;
  const SharedAddress elsewhere_;
};

}  // namespace wootz
