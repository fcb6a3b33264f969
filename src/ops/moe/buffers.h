// What `moe` keeps in its workspace.
#pragma once

#include "ops/linear/stack.h"
#include "wootz/moe.h"

namespace wootz {

/// Rows in the experts' precision.
struct ScaledRows {
  Tensor values, scales;
};

/// The blocks that share the sorting.
inline constexpr int kMaxSorters = 32;

struct TileList {
  TokenTile* tiles;
  int32_t* count;
  int32_t* claimed;  ///< Starts at 0, for a kernel whose blocks take work as they become free.
};

/// A matrix has a row for each slot, aligned to 16 bytes. Rows are in the slots' order, or else grouped by expert.
struct Buffers {
  Tensor hidden;   ///< The activation's results.
  Tensor results;  ///< The experts'.
  ScaledRows x, rounded_hidden;

  int32_t* rows;     ///< Of each slot, or -1.
  int32_t* tokens;   ///< Of each row.
  int32_t* experts;  ///< Of each row.
  int32_t* row_count;
  int32_t* tallies;   ///< [kMaxSorters][experts]
  TileList lists[2];  ///< For each projection.

  int64_t bytes;

  explicit Buffers(const MoeArgs& args);
};

/// For any routing.
int64_t most_tiles(const MoeArgs& args, int tile_tokens);

}  // namespace wootz
