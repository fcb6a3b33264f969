// How a block of the direct kernels divides its warps and its shared memory.
#pragma once

#include "wootz/moe.h"

namespace wootz {

inline constexpr int kDirectWarps = 8;

/// A step is what a warp multiplies between two waits.
constexpr int chunks_per_step(bool packed) { return packed ? 2 : 1; }

/// The steps that a warp has in shared memory or under way.
constexpr int steps_in_ring(bool packed) { return packed ? 3 : 2; }

enum class Projection { gate_up, down };

struct DirectLayout {
  int group_shift;  ///< A group is up to 2^shift slots of one expert.
  int team_shift;   ///< So many warps split the steps of a group and a strip, whatever the number of tokens.
  int steps;
  int most_groups;
  int blocks_per_sm;

  // In bytes. The warps' rings come first.
  int stage_bytes, scales_offset;
  int partial_sums;
  int slot_experts, latest_groups, group_count, group_experts, group_sizes, members;
  int row_scales, slot_weights;
  int results;  ///< -1 if they are in global memory.
  int shared_memory;

  DirectLayout(const MoeArgs& args, Projection projection, const DeviceInfo& device);
};

bool suits_direct(const MoeArgs& args);

}  // namespace wootz
