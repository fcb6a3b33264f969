// What device code knows of its launch. Code that takes a `Cta` never reads its block's index, names shared memory or
// waits for another kernel itself. So it can be a kernel of its own, or one phase of a persistent kernel.
#pragma once

#include "device/pdl.cuh"
#include "device/shared.cuh"

namespace wootz {

/// The `Cta` of a kernel that does nothing else.
struct OwnLaunch {
  WOOTZ_DEVICE unsigned index() const { return blockIdx.x; }
  WOOTZ_DEVICE unsigned count() const { return gridDim.x; }
  WOOTZ_DEVICE unsigned threads() const { return blockDim.x; }  ///< They are the block's first.
  WOOTZ_DEVICE SharedAddress shared_memory() const { return dynamic_shared_memory(); }
  WOOTZ_DEVICE void sync() const { __syncthreads(); }

  /// Until the inputs have been written. Before that, only prefetchable weights may be read.
  WOOTZ_DEVICE void wait() const { pdl::wait(); }
  /// Lets what follows start on its weights.
  WOOTZ_DEVICE void release() const { pdl::release(); }
};

}  // namespace wootz
