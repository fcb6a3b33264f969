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

namespace wootz {

/// For before the wait. The first read of each line of a kernel's parameters takes as long as one from L2.
template <class Params>
WOOTZ_DEVICE void warm_parameters(const Params& params) {
  constexpr int kLineWords = 16;
  uint32_t all = 0;
#pragma unroll
  for (int i = 0; i < sizeof(Params) / 4; i += kLineWords) all += reinterpret_cast<const uint32_t*>(&params)[i];
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %0, 0x9E3779B9; @p nanosleep.u32 0; }" ::"r"(all) : "memory");
}

}  // namespace wootz
