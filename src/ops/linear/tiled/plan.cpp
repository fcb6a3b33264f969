#include "ops/linear/tiled/plan.h"

#include <algorithm>
#include <array>
#include <climits>
#include <numeric>
#include <optional>
#include <tuple>

#include "core/view.h"
#include "ops/linear/fixed_order.h"
#include "ops/linear/forms.h"
#include "ops/linear/kernels.h"
#include "ops/linear/neighbours.h"
#include "ops/linear/tiled/cost.h"

namespace wootz {
namespace {

/// What a block fetches into L2 beyond its ring, before the dependency wait.
constexpr int kL2Bytes = 20 * kKiB;

/// As kLayerReleaseBytes. A packed byte takes longer.
constexpr int kPackedReleaseBytes = 40 * kKiB;

/// Memory idles while sums are stored and the next kernel's x arrives, unless that kernel's weights fill the gap. If it
/// starts much earlier they only slow this one. So it starts when a block has so many bytes left to request.
int release_bytes(const TilePlan& plan, int64_t tokens, const DeviceInfo& device) {
  // With an early start, SMs that this kernel leaves empty take two blocks of the next.
  const bool full = plan.blocks >= device.sms;
  if (tokens <= 32) return (full ? 86 : 70) * kKiB;
  return (full || (tokens <= 64 && plan.splits == 1) ? 56 : 44) * kKiB;
}

/// The tokens that pass over the weight together: what L2 holds beside the weights, or enough for a square round.
int64_t band_tokens(const WeightSpec& spec) {
  return std::max<int64_t>(12 * kKiB * kKiB / (chunks_of(spec) * kRowBytes), 2048);
}

/// Shared memory's share of the plan. False if the shape does not fit.
bool lay_out(TilePlan& plan, const TileShape& shape, const LinearArgs& args, const DeviceInfo& device) {
  const int scales = args.spec.format == WeightFormat::fp8_block ? kRowScaleBytes + 4 * plan.tokens : 0;
  plan.weights_offset = shape.depth() * plan.tokens * kRowBytes;

  const bool stays = plan.blocks < int64_t{plan.token_tiles} * plan.row_tiles * plan.cluster();
  const int warps = shape.warps(), values = plan.tokens * shape.rows();
  const int out = plan.staged ? 2 * values : 4 * values / warps * round_up(warps, plan.splits);
  const int factors = 8 * shape.rows() + 4 * plan.tokens;
  const bool stages_residuals = !plan.staged && args.residual && form_of_results(args) == PairsBecome::words;
  const int residuals =
      stages_residuals * 16 * shape.threads() * ceil_div(values / shape.threads() / 8, plan.sharers(shape));
  const int budget = shape.whole_sm() ? static_cast<int>(device.shared_memory) : half_shared_memory(device);
  RingLayout& ring = plan.ring;
  ring.stage_bytes = round_up(plan.weights_offset + shape.weight_bytes() + scales, RingLayout::kAlignment);
  // A block's only tile leaves by way of the ring's memory.
  ring.stages =
      std::min((budget - (stays ? out : 0) - factors - residuals - RingLayout::kBarrierBytes) / ring.stage_bytes,
               RingLayout::kMaxStages);
  plan.out_offset = stays ? ring.stages * ring.stage_bytes : 0;
  plan.factors_offset = std::max(plan.out_offset + out, ring.stages * ring.stage_bytes);
  plan.residuals_offset = plan.factors_offset + factors;
  ring.barriers_offset = plan.residuals_offset + residuals;
  return ring.stages >= 3 && ring.shared_memory() <= budget;
}

/// How the launch overlaps with those before and after it.
void settle_overlap(TilePlan& plan, const TileShape& shape, const LinearArgs& args, const DeviceInfo& device) {
  const auto neighbours = Neighbours::of(args);
  const int64_t own_chunks = ceil_div(chunks_of(args.spec), plan.splits);
  // Two blocks on an SM cost most if they are long, or bound by unpacking.
  const bool is_long = neighbours.in_layer() && own_chunks * shape.weight_bytes() > 256 * kKiB;
  const bool lone =
      (shape.packed() || is_long) && plan.blocks <= plan.cluster() * places_for(plan.cluster(), device.sms);
  plan.shared_memory = std::max(plan.ring.shared_memory(), lone ? lone_shared_memory(device) : 0);
  plan.release_chunks = INT_MAX;
  if (shape.whole_sm()) return;

  const int in_layer = shape.packed() ? kPackedReleaseBytes : kLayerReleaseBytes;
  const int release = neighbours.in_layer() ? in_layer : release_bytes(plan, args.x.shape[0], device);
  plan.release_chunks = release * shape.depth() / shape.weight_bytes();
  // The loads of a norm or of attention's merge would queue behind these.
  plan.l2_stages = neighbours.follows_norm || (neighbours.adds && !is_long) ? 0 : kL2Bytes / shape.weight_bytes();
  // Short parts of K, two to an SM, cannot afford to fill their rings slowly.
  const bool hurried =
      !neighbours.in_layer() && plan.splits > 1 && plan.blocks > device.sms && own_chunks <= 2 * plan.ring.stages;
  plan.ring.pace = shape.packed() || hurried ? 0 : pace_for(shape.weight_bytes(), plan.blocks, device);
}

/// Rules out what the cost model was not fitted to: needless padding, and splits that overfill the card.
bool plausible(const TilePlan& plan, const TileShape& shape, const LinearArgs& args, const DeviceInfo& device) {
  const int64_t tokens = args.x.shape[0], token_tiles = ceil_div(tokens, plan.tokens);
  if (plan.tokens > shape.least_tokens() && token_tiles * (plan.tokens - kWidthStep) >= tokens) return false;
  if (plan.tokens > 64 && plan.tokens >= 2 * tokens) return false;
  if (token_tiles > 1 && plan.tokens < (token_tiles > 2 && plan.row_tiles > 4 ? 48 : 32)) return false;
  if (plan.sharing != Sharing::none) return tokens > (plan.sharing == Sharing::x ? 96 : plan.tokens);
  return plan.splits == 1 || device.batch_invariant ||
         plan.blocks <= device.sms * (shape.whole_sm() || plan.splits > 3 || args.residual ? 1 : 2);
}

/// Whether the copy engine can store the results, and the kernel has code to stage them.
bool can_stage(const LinearArgs& args) {
  const bool activated = args.activation != Activation::none;
  if (args.out_scale && !makes_codes(args)) return false;
  if (args.out.dtype == DType::float32 || (activated ? bool(args.residual) : bool(args.spec.gated))) return false;
  return row_bytes(args.out) % 16 == 0 && args.out.strides[0] > 0 && rows_aligned(16, args.out, args.residual);
}

/// Completes a plan that has its tile and its mode. False if those do not suit the arguments.
bool complete(TilePlan& plan, const TileShape& shape, const LinearArgs& args, const DeviceInfo& device) {
  const int cluster = plan.cluster();
  if (cluster > 1 && (!(device.features & feature::clusters) || cluster > device.sms)) return false;
  if (plan.splits > ceil_div(chunks_of(args.spec), shape.grain())) return false;
  if (args.spec.format == WeightFormat::fp8_block && !has_one_scale(args.spec, shape.unit_rows())) return false;

  if (plan.sharing != Sharing::none && !shape.whole_sm()) return false;
  const bool whole_lines = shape.rows() / (args.activation == Activation::none ? 1 : 2) % kChunkColumns == 0;
  plan.staged = plan.splits == 1 && plan.tokens > kWidthStep && whole_lines && can_stage(args);
  if (shape.bare() && !plan.staged) return false;

  const int tokens = plan.tokens * (plan.sharing == Sharing::weights ? 2 : 1);
  plan.token_tiles = static_cast<int>(ceil_div(args.x.shape[0], tokens));
  plan.row_tiles = static_cast<int>(ceil_div(args.spec.n, shape.rows() * (plan.sharing == Sharing::x ? 2 : 1)));
  plan.band = static_cast<int>(std::min<int64_t>(band_tokens(args.spec) / tokens, plan.token_tiles));
  const int64_t tiles = int64_t{plan.token_tiles} * plan.row_tiles;
  // As few blocks as take the same number of rounds, which leaves L2 less to hold.
  const int64_t rounds = shape.lasts() && plan.staged ? ceil_div(tiles, device.sms / cluster) : 1;
  int64_t clusters = ceil_div(tiles, rounds);
  // Each is to have its turn at the last, lighter tile of tokens.
  while (shape.skips() && rounds > 1 && std::gcd(clusters, plan.band) > 1 && (clusters + 1) * cluster <= device.sms)
    ++clusters;
  plan.blocks = cluster * clusters;
  return lay_out(plan, shape, args, device);
}

struct Splits {
  int least = 1, most = kMaxSplits;
};

/// Calls `visit(variant, plan, cycles)` for the variant if it suits the arguments, or with none, for each that is
/// plausible.
template <class Visit>
void each_plan(const LinearArgs& args, const DeviceInfo& device, int64_t variant, Splits splits, Visit visit) {
  int number = 0;
  const auto shapes = shapes_for(args.spec);
  for (int index = 0; index < std::ssize(shapes); ++index) {
    const TileShape& shape = shapes[index];
    for (int tokens = shape.least_tokens(); tokens <= shape.most_tokens(); tokens += kWidthStep) {
      for (int mode = 0; mode < kModes; ++mode) {
        if (++number != variant && variant) continue;
        TilePlan plan{};
        plan.shape = index, plan.tokens = tokens, plan.splits = mode < kMaxSplits ? mode + 1 : 1;
        plan.sharing = static_cast<Sharing>(std::max(mode + 1 - kMaxSplits, 0));
        if (plan.splits < splits.least || plan.splits > splits.most) continue;
        if (!complete(plan, shape, args, device)) continue;
        if (variant || plausible(plan, shape, args, device)) visit(number, plan, estimate(plan, shape, args, device));
      }
    }
  }
}

std::optional<TilePlan> search(const LinearArgs& args, const DeviceInfo& device, int64_t variant, Splits splits) {
  std::optional<TilePlan> best;
  double fewest = 0;
  each_plan(args, device, variant, splits, [&](int64_t, const TilePlan& plan, double cycles) {
    if (!best || cycles < fewest) best = plan, fewest = cycles;
  });
  if (best) settle_overlap(*best, shapes_for(args.spec)[best->shape], args, device);
  return best;
}

TilePlan required(const std::optional<TilePlan>& plan, int64_t variant) {
  if (plan) return *plan;
  fail(Error::Kind::unsupported, "linear: variant ", variant, " was forced, but it does not suit the arguments");
}

/// What is best for decoding.
Splits fixed_splits(const LinearArgs& args, DeviceInfo device) {
  if (streams_when_invariant(args.spec)) {
    const int parts = fixed_parts(args.spec, device);
    return {parts, parts};
  }
  LinearArgs decoding{.spec = args.spec};
  decoding.x.shape[0] = kWidthStep, decoding.out.dtype = DType::float32;
  device.batch_invariant = 0;
  const int splits = required(search(decoding, device, 0, {.most = most_fixed_parts(args.spec)}), 0).splits;
  return {splits, splits};
}

}  // namespace

TilePlan plan_tiles(const LinearArgs& args, const DeviceInfo& device, int64_t variant) {
  const Choice* choice = variant ? nullptr : tuned_choice(linear_problem, args, device);
  const int64_t tuned = choice && choice->kernel == "sm90a_linear" ? choice->variant : 0;
  // A search takes longer than a launch, and a model's layers repeat a few products.
  const WeightSpec& spec = args.spec;
  const auto key =
      std::tuple(spec.format, spec.n, spec.k, spec.gated, spec.block_rows, args.x.shape[0], args.activation,
                 can_stage(args), form_of_results(args), Neighbours::of(args), device.features, device.sms,
                 device.shared_memory, device.batch_invariant, variant, tuned);
  thread_local std::array<std::pair<std::decay_t<decltype(key)>, TilePlan>, 16> recent{};
  thread_local size_t searches = 0;
  for (const auto& [known, plan] : recent) {
    if (known == key) return plan;
  }
  std::optional<TilePlan> found = tuned ? search(args, device, tuned, {}) : std::nullopt;
  if (!found) found = search(args, device, variant, device.batch_invariant ? fixed_splits(args, device) : Splits{});
  const TilePlan plan = required(found, variant);
  recent[searches++ % recent.size()] = {key, plan};
  return plan;
}

std::vector<int64_t> promising_variants(const LinearArgs& args, const DeviceInfo& device) {
  constexpr size_t kMost = 12;
  std::vector<std::pair<double, int64_t>> ranked;
  each_plan(args, device, 0, {},
            [&](int64_t variant, const TilePlan&, double cycles) { ranked.emplace_back(cycles, variant); });
  std::ranges::sort(ranked);
  std::vector<int64_t> variants(std::min(ranked.size(), kMost));
  for (size_t i = 0; i < variants.size(); ++i) variants[i] = ranked[i].second;
  return variants;
}

}  // namespace wootz
