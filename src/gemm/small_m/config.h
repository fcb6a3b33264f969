// How the small-M kernel divides a GEMM among blocks and warps, and the cost model that decides it.
#pragma once

#include "core/pipeline_layout.h"
#include "epilogue/norm.h"
#include "formats/formats.h"
#include "gemm/problem.h"

namespace wootz {

/// The most warps of a block that multiply. With a producer, two such blocks fill an SM's registers.
inline constexpr int kMaxConsumers = 9;

inline constexpr int kMaxCluster = 8;

/// The K blocks that a warp takes from each stage. Two small ones repay the barriers better than one.
constexpr int k_blocks_per_turn(bool small_tiles, int block_tokens, bool fixed_splits) {
  return small_tiles && (fixed_splits || block_tokens <= kTileTokens) ? 2 : 1;
}

struct SmallMConfig {
  int block_tokens;    ///< Rows of x in a block.
  int groups;          ///< The warp tiles are dealt evenly to so many clusters.
  int cluster;         ///< Blocks that split K between them.
  int row_warps;       ///< The most warp tiles that a block has.
  int k_warps;         ///< Warps that share a warp tile, taking its K blocks in turn.
  int split_k_blocks;  ///< If not 0, each of them has a split of so many instead.
  int depth;           ///< The K blocks of each warp tile in a stage.
  int l2_stages;       ///< Stages beyond the pipeline that are fetched into L2 while the previous kernel runs.

  int release_k_blocks;  ///< The next kernel may start when so many are still to be requested.

  // Shared memory, in bytes. A stage has the weights as [row_warps][depth] K blocks, x, and any scales.
  PipelineLayout pipeline;
  int warp_tile_pitch, x_offset, scales_offset;
  int partials_offset;
  /// If the block normalises x, that lies here as it would in each stage. Its sums of squares follow.
  int resident_offset, resident_pitch, squares_offset;
  int shared_memory;  ///< What a block asks for.
};

inline constexpr int kMostNormalized = 2;

/// Every block reads all of x for that, and keeps its own columns.
inline bool can_normalize(const WeightSpec& spec, int64_t tokens) {
  return tokens <= kMostNormalized && spec.k <= kMostNormalizedColumns;
}

/// Whether TMA's kernel can hand its results to peers, and in whole sectors of 32 bytes.
inline bool can_send(const SmallMConfig& config, int64_t tokens) {
  return tokens <= kSomeTokens && config.block_tokens <= kSomeTokens && config.cluster <= 2 && !config.resident_pitch;
}

/// `device` has only the features that the kernel will use.
SmallMConfig choose_small_m_config(const WeightSpec& spec, int64_t tokens, const DeviceInfo& device,
                                   Neighbours neighbours = {});

/// For up to kFewTokens, in the order of `fixed_splits`.
SmallMConfig choose_invariant_small_m_config(const WeightSpec& spec, int64_t tokens, const DeviceInfo& device,
                                             Neighbours neighbours = {});

}  // namespace wootz
