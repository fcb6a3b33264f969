// The experts for many tokens. Slots get rows that are grouped by expert, with no padding. Two stacked products follow,
// and a last pass adds up each token's results. The host knows nothing of the routing.
#pragma once

#include "ops/moe/buffers.h"
#include "ops/moe/rounding.h"

namespace wootz {

/// An expert's rows are dealt evenly, in whole units, to as few tiles as hold them.
struct TileRule {
  int unit, tokens;
};

/// Writes the lists of `buffers`.
void group_slots(Context& context, const MoeArgs& args, const Buffers& buffers, TileRule rule);

enum class RowOrder {
  tokens,    ///< Both matrices have a row for each token.
  gathered,  ///< The source does, and the result is grouped.
  grouped,   ///< Both are.
};

/// Copies rows, with any scales that they have, or rounds them. Gives the parts of `to` that were written.
ScaledRows round_rows(Context& context, const Buffers& buffers, const ScaledRows& from, ScaledRows to,
                      const Rounding& rounding, RowOrder order);

void combine_results(Context& context, const MoeArgs& args, const Buffers& buffers);

struct GroupedKernel {
  TileRule rule;
  bool gathers;  ///< Whether to give `multiply` x as it is, with each row's token in `sources`.
  void (*multiply)(Context&, const StackedProduct&, int tile_tokens, const int32_t* sources);
};

void run_grouped(Context& context, const MoeArgs& args, const GroupedKernel& kernel);

}  // namespace wootz
