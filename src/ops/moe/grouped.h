// The experts for many tokens. Slots get rows that are grouped by expert, with no padding. Two grouped GEMMs follow,
// and a last pass adds up each token's results. The host knows nothing of the routing.
#pragma once

#include <array>

#include "epilogue/rounding.h"
#include "gemm/kernels.h"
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
struct Buffers : DecodeBuffers {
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

/// For each projection.
using TileRules = std::array<TileRule, 2>;

/// What other blocks of the sort's launch do meanwhile.
struct Errands {
  ScaledRows* rounded_x;  ///< Optional. It gets x, in `RowOrder::tokens`.
  int64_t ahead_bytes;    ///< Of the first experts' weights, for L2. That needs `feature::bulk_copy`.
};

/// Writes the lists of `buffers`.
void group_slots(Context& context, const MoeArgs& args, const Buffers& buffers, const TileRules& rules,
                 const Errands& errands = {});

/// The same for rows that come in batches. Their `tokens` are then their places within those.
void group_batches(Context& context, const BatchedMoeArgs& args, const Buffers& buffers, const TileRules& rules);

enum class RowOrder {
  tokens,     ///< Both matrices have a row for each token.
  scattered,  ///< The source does, and the result is grouped.
  grouped,    ///< Both are.
  batched,    ///< The source has a batch for each expert, and the result is grouped.
};

/// Copies rows, with any scales that they have, or rounds them. Gives the parts of `to` that were written.
ScaledRows round_rows(Context& context, const MoeArgs& args, const Buffers& buffers, const ScaledRows& from,
                      ScaledRows to, const Rounding& rounding, RowOrder order);

void combine_results(Context& context, const MoeArgs& args, const Buffers& buffers);
void scatter_results(Context& context, const BatchedMoeArgs& args, const Buffers& buffers);

struct GroupedKernel {
  TileRules rules;
  bool gathers;    ///< Whether it takes `sources`.
  bool quantizes;  ///< Whether it takes `out_scales`.
  int64_t ahead_bytes;
  void (*multiply)(Context&, const GroupedGemm&);
};

}  // namespace wootz
