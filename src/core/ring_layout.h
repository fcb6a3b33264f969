// What the host decides about a kernel's ring of stages (see device/ring.cuh).
#pragma once

#include "wootz/context.h"

namespace wootz {

inline constexpr int kKiB = 1024;

/// Whether compute-sanitizer started this process.
bool under_sanitizer();

struct RingLayout {
  static constexpr int kMaxStages = 16;
  static constexpr int kBarrierBytes = (2 * kMaxStages + 1) * 8;
  /// Of stages, because the copy engine's swizzle repeats after so many bytes.
  static constexpr int kAlignment = kKiB;

  int stages;
  int stage_bytes;
  int barriers_offset;
  /// One lane speaks for its warp, after `__syncwarp`. Racecheck cannot follow an order through two steps, so for it
  /// all do.
  int draining_lanes = under_sanitizer() ? 32 : 1;

  /// The barriers come last.
  int shared_memory() const { return barriers_offset + kBarrierBytes; }
};

/// Half an SM, so that the next kernel can load its weights into the other half, unless that leaves too short a ring.
inline int half_shared_memory(const DeviceInfo& device) {
  const int whole = static_cast<int>(device.shared_memory), half = (whole - kKiB) / 2;  // CUDA keeps 1 KiB a block.
  return half >= 80 * kKiB ? half : whole;
}

}  // namespace wootz
