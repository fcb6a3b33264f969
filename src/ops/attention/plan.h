// How the portable kernel divides attention among blocks. It depends on shapes alone, so a graph serves any lengths.
#pragma once

#include "ops/attention/kernels.h"

namespace wootz {

/// The keys that a block takes at a time.
inline constexpr int kTileKeys = 64;
/// A row is one head of one query. A block takes rows that share a KV head: few when decoding, many otherwise.
inline constexpr int kFewRows = 16, kManyRows = 64;

struct AttentionPlan {
  int rows;       ///< In a tile.
  int64_t tiles;  ///< For each KV head. In a ragged batch, some turn out empty.
  int splits;     ///< Of a tile's keys. If there are several, their results meet in the workspace.
};

AttentionPlan plan_attention(const AttentionArgs& args, const DeviceInfo& device);

/// The most that splits times tokens times heads can be, for these arguments or smaller ones.
int64_t most_partial_rows(const AttentionArgs& args, const DeviceInfo& device);

}  // namespace wootz
