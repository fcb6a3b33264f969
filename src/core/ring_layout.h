// What the host decides about a kernel's ring of stages (see device/ring.cuh).
#pragma once

#include "wootz/context.h"

namespace wootz {

inline constexpr int kKiB = 1024;

/// Whether compute-sanitizer started this process.
bool under_sanitizer();

struct RingLayout {
  static constexpr int kMaxStages = 16;
  static constexpr int kBarrierBytes = (2 * kMaxStages + 2) * 8;
  /// Of stages, because the copy engine's swizzle repeats after so many bytes.
  static constexpr int kAlignment = kKiB;

  int stages;
  int stage_bytes;
  int barriers_offset;
  /// One lane speaks for its warp, after `__syncwarp`. Racecheck cannot follow an order through two steps, so for it
  /// all do.
  int draining_lanes = under_sanitizer() ? 32 : 1;

  /// The cycles for each KiB that is requested before the dependency wait, or 0 for all at once. The few loads of the
  /// kernels that still run would queue behind a burst.
  int pace = 0;

  /// The barriers come last.
  int shared_memory() const { return barriers_offset + kBarrierBytes; }
};

/// A little over an SM's share of memory.
inline constexpr int kPace = 65;

/// Half an SM, so that the next kernel can load its weights into the other half, unless that leaves too short a ring.
inline int half_shared_memory(const DeviceInfo& device) {
  const int whole = static_cast<int>(device.shared_memory), half = (whole - kKiB) / 2;  // CUDA keeps 1 KiB a block.
  return half >= 80 * kKiB ? half : whole;
}

/// A block that asks for so much shares its SM with none of its own launch. Early blocks go wherever there is room, and
/// two on one SM would take twice as long as the rest.
inline int lone_shared_memory(const DeviceInfo& device) {
  return half_shared_memory(device) < device.shared_memory ? half_shared_memory(device) + 128 : 0;
}

/// What such a block leaves to one of another launch, beside those of a few small kernels.
inline int lesser_half_shared_memory(const DeviceInfo& device) {
  return half_shared_memory(device) - (lone_shared_memory(device) ? 3 * kKiB : 0);
}

}  // namespace wootz
