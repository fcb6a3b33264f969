#include <climits>

#include "gemm/kernels.h"
#include "gemm/routing.h"
#include "ops/moe/grouped.h"
#include "ops/moe/kernels.h"

namespace wootz {
namespace {

/// From the rows of x to `buffers.results`. With `sources`, x has a row for each token and the first GEMM gathers them.
void run_gemms(Context& context, const MoeArgs& args, const GroupedKernel& kernel, const Buffers& buffers,
               const ScaledRows& rows, const int32_t* sources) {
  auto multiply = [&](const ScaledRows& out, const ScaledRows& x, bool down) {
    const ExpertWeights& w = down ? args.down : args.gate_up;
    const TileList& list = buffers.lists[down];
    const int tokens = kernel.rules[down].tokens;
    const LinearArgs gemm{.out = out.values,
                          .x = x.values,
                          .weight = w.weight,
                          .spec = w.spec,
                          .bias = w.bias,
                          .weight_scales = w.weight_scales,
                          .x_scales = x.scales};
    const BatchedGemm batched{gemm, down ? Gate{} : gate_of(args), {list.tiles, list.count, most_tiles(args, tokens)}};
    kernel.multiply(context, {batched, tokens, list.claimed, down ? nullptr : sources, out.scales, args.out.dtype});
  };
  const Rounding rounding = Rounding::of_hidden(args);
  const bool rounds_at_once = kernel.quantizes && rounding.by_group;
  ScaledRows hidden = rounds_at_once ? buffers.rounded_hidden : ScaledRows{buffers.hidden};
  multiply(hidden, rows, /*down=*/false);
  if (rounding.rounds() && !rounds_at_once)
    hidden = round_rows(context, args, buffers, hidden, buffers.rounded_hidden, rounding, RowOrder::grouped);
  multiply({buffers.results}, hidden, /*down=*/true);
}

void run(Context& context, const MoeArgs& args, const GroupedKernel& kernel) {
  const Buffers buffers(args);
  if (slots_of(args) > 0) {
    const Rounding rounding = Rounding::of_x(args);
    const bool near = rows_aligned(16, args.x) && std::abs(row_pitch(args.x)) <= INT_MAX;
    const bool rounds_beside = kernel.gathers && (rounding.rounds() || !near);
    ScaledRows x = rounds_beside ? buffers.x : ScaledRows{args.x, args.x_scales};
    group_slots(context, args, buffers, kernel.rules, {rounds_beside ? &x : nullptr, kernel.ahead_bytes});
    if (!kernel.gathers) x = round_rows(context, args, buffers, x, buffers.x, rounding, RowOrder::scattered);
    run_gemms(context, args, kernel, buffers, x, kernel.gathers ? buffers.tokens : nullptr);
  }
  combine_results(context, args, buffers);
}

void run(Context& context, const BatchedMoeArgs& args, const GroupedKernel& kernel) {
  const MoeArgs slots = as_slots(args, args.max_rows);
  const Buffers buffers(slots);
  group_batches(context, args, buffers, kernel.rules);
  const ScaledRows x =
      round_rows(context, slots, buffers, {args.x, args.x_scales}, buffers.x, Rounding::of_x(slots), RowOrder::batched);
  run_gemms(context, slots, kernel, buffers, x, nullptr);
  scatter_results(context, args, buffers);
}

GroupedKernel portable_kernel(const MoeArgs& args) {
  const int tokens =
      slots_of(args) <= kFewTokens * experts_of(args) ? kFewTokens : wide_batched_tokens(info_of(args.down.spec));
  auto multiply = [](Context& on, const GroupedGemm& gemm) { cuda_batched_gemm(on, gemm, gemm.tile_tokens); };
  const TileRule rule{8, tokens};
  return {.rules = {rule, rule}, .gathers = false, .quantizes = false, .multiply = multiply};
}

#if WOOTZ_WITH_SM90A
GroupedKernel sm90a_kernel(const Context& context, const MoeArgs& args) {
  // A smaller tile leaves more of the pipeline to the weights. It should still hold most experts' rows.
  const int64_t likely = std::min(2 * slots_of(args) / std::max<int64_t>(experts_of(args), 1) + 8, args.x.shape[0]);
  auto rule_for = [&](const WeightSpec& spec) { return sm90a_tile_rule(spec, likely, context.info()); };
  const WeightSpec& first = args.gate_up.spec;
  // Threads that gather slow the tensor cores by a sixth. Where those are the bound, a copy of x soon repays itself.
  const bool gathers = first.n <= (info_of(first).promotes() ? 1536 : 512) || slots_of(args) < 128 * experts_of(args);
  // Memory idles until the sort has ended. Where it is the bound and most experts are chosen, it can begin on the
  // first.
  constexpr int64_t kAheadBytes = 32 << 20;
  const int64_t rows_each = slots_of(args) / std::max<int64_t>(Routing(args).known_ids, 1);
  return {.rules = {rule_for(first), rule_for(args.down.spec)},
          .gathers = gathers,
          .quantizes = true,
          .ahead_bytes = rows_each >= 1 && rows_each <= 32 ? kAheadBytes : 0,
          .multiply = sm90a_grouped_gemm};
}
#endif

}  // namespace

void cuda_grouped_moe(Context& context, const MoeArgs& args) { run(context, args, portable_kernel(args)); }

void cuda_batched_moe(Context& context, const BatchedMoeArgs& args) {
  run(context, args, portable_kernel(as_slots(args, args.expected_rows)));
}

#if WOOTZ_WITH_SM90A
void sm90a_grouped_moe(Context& context, const MoeArgs& args) { run(context, args, sm90a_kernel(context, args)); }

void sm90a_batched_moe(Context& context, const BatchedMoeArgs& args) {
  run(context, args, sm90a_kernel(context, as_slots(args, args.expected_rows)));
}
#endif

}  // namespace wootz
