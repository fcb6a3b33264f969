// How a block of the decode kernels divides its warps and its shared memory.
#pragma once

#include "formats/format.h"
#include "wootz/moe.h"

namespace wootz {

inline constexpr int kDecodeWarps = 8;

/// A step is what a warp multiplies between two waits.
constexpr int k_blocks_per_step(bool small_tiles) { return small_tiles ? 2 : 1; }

inline int step_columns(const WeightSpec& spec) {
  return k_blocks_per_step(info_of(spec).small_tiles()) * info_of(spec).block_k;
}

/// The steps that a warp has in shared memory or under way.
constexpr int steps_in_pipeline(bool small_tiles) { return small_tiles ? 3 : 2; }

/// Where x begins in a stage.
constexpr int x_offset_of(int weight_bytes) { return round_up(weight_bytes, kRowBytes); }

enum class Projection { gate_up, down };

struct DecodeConfig {
  int group_shift;  ///< A group is up to 2^shift slots of one expert.
  int split_shift;  ///< So many warps split the steps of a group and a warp tile, whatever the number of tokens.
  int steps;
  int most_groups;
  int blocks_per_sm;
  int paired;  ///< 1 if two blocks of a cluster share a warp tile of the down projection, and take its groups in turn.

  // In bytes. The warps' pipelines come first.
  int stage_bytes, scales_offset;
  int partial_sums;
  int slot_experts, latest_groups, group_count, group_experts, group_sizes, members;
  int row_scales, slot_weights;
  int results;  ///< -1 if they are in global memory.
  int shared_memory;

  DecodeConfig(const MoeArgs& args, Projection projection, const DeviceInfo& device);
};

bool suits_decode(const MoeArgs& args);

}  // namespace wootz
