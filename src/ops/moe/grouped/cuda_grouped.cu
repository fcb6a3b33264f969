#include "ops/moe/grouped/passes.h"
#include "ops/moe/kernels.h"
#include "ops/moe/routing.h"

namespace wootz {

void run_grouped(Context& context, const MoeArgs& args, const GroupedKernel& kernel) {
  const Buffers buffers(args);
  const TokenTiles tiles{buffers.tiles, buffers.tile_count, most_tiles(args, kernel.rule.tokens)};
  auto multiply = [&](const Tensor& out, const ScaledRows& x, const ExpertWeights& w, Gate gate,
                      const int32_t* sources) {
    const LinearArgs product{.out = out,
                             .x = x.values,
                             .weight = w.weight,
                             .spec = w.spec,
                             .weight_scales = w.weight_scales,
                             .x_scales = x.scales};
    kernel.multiply(context, {product, gate, tiles}, kernel.rule.tokens, sources);
  };

  if (slots_of(args) > 0) {
    group_slots(context, args, buffers, kernel.rule);
    ScaledRows x{args.x, args.x_scales}, hidden{buffers.hidden};
    const Rounding x_rounding = Rounding::of_x(args), hidden_rounding = Rounding::of_hidden(args);
    if (!kernel.gathers || x_rounding.rounds() || !rows_aligned(16, args.x)) {
      x = round_rows(context, buffers, x, buffers.x, x_rounding,
                     kernel.gathers ? RowOrder::tokens : RowOrder::gathered);
    }
    multiply(buffers.hidden, x, args.gate_up, gate_of(args), kernel.gathers ? buffers.tokens : nullptr);
    if (hidden_rounding.rounds()) {
      hidden = round_rows(context, buffers, hidden, buffers.rounded_hidden, hidden_rounding, RowOrder::grouped);
    }
    multiply(buffers.results, hidden, args.down, {}, nullptr);
  }
  combine_results(context, args, buffers);
}

void cuda_grouped_moe(Context& context, const MoeArgs& args) {
  const int tokens = slots_of(args) <= kSmallStackTile * experts_of(args) ? kSmallStackTile : kLargeStackTile;
  auto multiply = [](Context& on, const StackedProduct& product, int tile_tokens, const int32_t*) {
    cuda_stacked_product(on, product, tile_tokens);
  };
  run_grouped(context, args, {.rule = {8, tokens}, .gathers = false, .multiply = multiply});
}

}  // namespace wootz
