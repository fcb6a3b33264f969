// Programmatic dependent launch: a kernel starts while its predecessor still runs.
//
// Before `wait` a kernel may read packed weights and nothing else, and writes no global memory. Every block must reach
// `wait`, or its successor could overtake its predecessor. nvcc moves loads through `const __restrict__` pointers above
// the wait, so `__restrict__`, `__ldg` and `.nc` are for packed weights only.
#pragma once

#include "core/common.h"

namespace wootz::pdl {

/// Lets the next kernel start, once every block has called this or ended.
WOOTZ_DEVICE void release() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// Waits until the previous kernel has ended and its writes are visible.
WOOTZ_DEVICE void wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// How a kernel with no weights to load begins.
WOOTZ_DEVICE void release_and_wait() {
  release();
  wait();
}

}  // namespace wootz::pdl
