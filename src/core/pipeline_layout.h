// What the host decides about a kernel's pipeline of stages (see device/pipeline.cuh).
#pragma once

#include <algorithm>

#include "wootz/context.h"

namespace wootz {

inline constexpr int kKiB = 1024;

/// Whether compute-sanitizer started this process.
bool under_sanitizer();

struct PipelineLayout {
  static constexpr int kMaxStages = 16;
  static constexpr int kBarrierBytes = (2 * kMaxStages + 2) * 8;
  /// Of stages, because TMA's swizzle repeats after so many bytes.
  static constexpr int kAlignment = kKiB;

  int stages;
  int stage_bytes;
  int barriers_offset;
  /// One lane speaks for its warp, after `__syncwarp`. Racecheck cannot follow an order through two steps, so for it
  /// all do.
  int releasing_lanes = under_sanitizer() ? 32 : 1;

  /// The cycles between stages that are requested before the PDL wait. The few loads of the kernels that still
  /// run would queue behind a burst.
  int pace = 0;

  /// The barriers come last.
  int shared_memory() const { return barriers_offset + kBarrierBytes; }
};

/// The `pace` at which so many blocks, with so many bytes of weights in a stage, ask for half as much again as memory
/// gives.
inline int pace_for(int stage_bytes, int64_t blocks, const DeviceInfo& device) {
  constexpr int64_t kCyclesPerKiB = 50;  // For an SM.
  return static_cast<int>(kCyclesPerKiB * stage_bytes * std::min(blocks, 2 * device.sms) / (kKiB * device.sms));
}

/// Half an SM, so that the next kernel can load its weights into the other half, unless that leaves too short a
/// pipeline.
inline int half_shared_memory(const DeviceInfo& device) {
  const int whole = static_cast<int>(device.shared_memory), half = (whole - kKiB) / 2;  // CUDA keeps 1 KiB a block.
  return half >= 80 * kKiB ? half : whole;
}

/// If blocks ask for so much, an SM takes no more than `blocks` of them. Early blocks go wherever there is room, and an
/// SM with more than its share would hold up the rest.
inline int shared_memory_to_admit(int64_t blocks, const DeviceInfo& device) {
  return static_cast<int>((device.shared_memory + kKiB) / (blocks + 1)) - kKiB + 128;
}

/// For a block that shares its SM only with one of another launch.
inline int lone_shared_memory(const DeviceInfo& device) {
  return half_shared_memory(device) < device.shared_memory ? shared_memory_to_admit(1, device) : 0;
}

/// What such a block leaves to one of another launch, beside those of a few small kernels.
inline int lesser_half_shared_memory(const DeviceInfo& device) {
  return half_shared_memory(device) - (lone_shared_memory(device) ? 3 * kKiB : 0);
}

}  // namespace wootz
