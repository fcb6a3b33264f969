#include <algorithm>
#include <array>
#include <climits>
#include <cmath>
#include <numeric>
#include <optional>
#include <tuple>

#include "core/view.h"
#include "epilogue/epilogue.h"
#include "gemm/kernels.h"
#include "gemm/operands.h"
#include "gemm/problem.h"
#include "gemm/sm90/config.h"

namespace wootz {
namespace {

// Bytes in a cycle: into one SM, and an SM's share of what L2 and memory give to all.
constexpr double kSmBytes = 74, kL2Bytes = 49, kMemoryBytes = 13;

/// From releasing a stage to having it full.
constexpr double kRefill = 1400;

/// A maximum with a rounded corner, because two bounds that are close overlap badly.
template <class... Bounds>
double soft_max(Bounds... bounds) {
  return std::sqrt(std::sqrt(((bounds * bounds * bounds * bounds) + ...)));
}

/// What dequantising or promotion adds to one M tile's GEMM with one K block.
struct Overhead {
  double rate = 1;      ///< A factor on the tensor cores' time.
  double busy = 0;      ///< Cycles that no other warpgroup can use.
  double latency = 0;   ///< Cycles that one can.
  double lockstep = 1;  ///< A factor for two blocks that share an operand, and so wait for each other.
};

Overhead overhead_of(const TileShape& shape, const WeightSpec& spec) {
  constexpr double kLatency = 85, kLockstep = 1.057;
  if (shape.small_tiles) return {1, 86, 150, kLockstep};
  if (shape.dequantizes()) return {1, 140, kLatency, kLockstep};
  if (!info_of(spec).promotes()) return {shape.groups > 2 ? 1.2 : 1};  // Its pipeline is short.
  if (!shape.swapped()) return {1.093, 0, kLatency, kLockstep};
  return {info_of(spec).block_scales ? 1.52 : 1, 29, kLatency, kLockstep};
}

/// The clusters that run at once.
int64_t places_for(int cluster, int64_t sms) {
  const int64_t unused = cluster > 2 ? std::max(sms / 26 * (cluster - 1), sms / 10) : 0;
  return std::max<int64_t>((sms - unused) / cluster, 1);
}

/// In cycles.
double estimate(const Sm90Config& config, const TileShape& shape, const LinearArgs& args, const DeviceInfo& device) {
  const int64_t tiles = int64_t{config.token_tiles} * config.row_tiles;
  const int64_t waves = ceil_div(tiles, places_for(config.cluster(), device.sms));
  const double rounds = shape.whole_sm() ? waves : ceil_div(waves, 2);
  // Where SMs are left empty, some come to hold two blocks of the next launch.
  const bool sparse = !shape.whole_sm() && waves == 1 && 11 * config.blocks < 10 * device.sms;
  const double neighbours = waves / rounds + (sparse ? 0.13 : 0);

  const int64_t all_tokens = round_up(args.x.shape[0], kWidthStep);
  const double tokens = std::min<int64_t>(all_tokens, config.tokens);
  const double x_bytes = tokens * kRowBytes, weight_bytes = shape.weight_bytes() / double(shape.depth());
  double tensor = config.tokens * shape.rows() / 32.0;
  if (shape.skips() && waves > 1 && config.multicast != Multicast::weights) {
    tensor *= ceil_div(all_tokens, kWgmmaM) / double(shape.groups * config.token_tiles);
  }
  const Overhead overhead = overhead_of(shape, args.spec);
  const double k_block =
      soft_max(neighbours * (tensor * overhead.rate + shape.height() / double(kWgmmaM) * overhead.busy),
               tensor / shape.groups + shape.m_tiles * overhead.latency / shape.slices,
               neighbours * (x_bytes + weight_bytes) / kSmBytes,
               kRefill / ((config.pipeline.stages - shape.slices) * shape.depth()));

  const double k_blocks = ceil_div(ceil_div(k_blocks_of(args.spec), shape.depth()), config.splits) * shape.depth();
  const double loaded = x_bytes / (config.multicast == Multicast::x ? 2 : 1) +
                        weight_bytes / (config.multicast == Multicast::weights ? 2 : 1);
  const double lockstep = config.multicast == Multicast::none ? 1 : overhead.lockstep;
  const double main = soft_max(rounds * k_blocks * k_block * lockstep,
                               tiles * config.cluster() * k_blocks * loaded / (device.sms * kL2Bytes));
  double memory = k_blocks_of(args.spec) * args.spec.n * weight_bytes / shape.rows() / (device.sms * kMemoryBytes);
  if (config.token_tiles > 1) memory *= 1.15;  // L2 does not catch every second reading.
  // Too few pipelines do not keep it busy. With the fewest tokens, any empty SM delays the next kernel's start.
  const int64_t enough = all_tokens == kWidthStep ? device.sms : device.sms * 5 / 6;
  if (!shape.whole_sm() && config.blocks < enough) memory *= 1.06;
  // Nor do short pipelines, once some SMs are down to one.
  if (!shape.whole_sm() && info_of(args.spec).bits > 8 && config.blocks > device.sms && config.pipeline.stages < 5)
    memory *= 1.08;

  const double sent = tokens * shape.rows() * sizeof(float) * shape.slices * (config.splits - 1) / config.splits;
  const double restart = !shape.whole_sm() ? 540 : (shape.is_persistent() && config.tma_store ? 0 : 5000);
  const double between = rounds * (config.splits * shape.slices > 1 ? 1700 + sent / 18 : 0) + (rounds - 1) * restart;
  // Memory serves the next kernel during the start and the end of blocks that leave room for it.
  if (!shape.whole_sm()) return soft_max(main + between + (config.blocks > device.sms ? 2500 : 1400), memory);
  return soft_max(main, memory) + between + (shape.small_tiles ? 1900 : shape.dequantizes() ? 2300 : 3900);
}

/// What a block fetches into L2 beyond its pipeline, before the PDL wait.
constexpr int kPrefetchBytes = 20 * kKiB;

/// As kLayerReleaseBytes. A packed byte takes longer.
constexpr int kDequantizeReleaseBytes = 40 * kKiB;

/// Memory idles during the epilogue and while the next kernel's x arrives, unless that kernel's weights fill the gap.
/// If it starts much earlier they only slow this one. So it starts when a block has so many bytes left to request.
int release_bytes(const Sm90Config& config, int64_t tokens, const DeviceInfo& device) {
  // With an early start, SMs that this kernel leaves empty take two blocks of the next.
  const bool full = config.blocks >= device.sms;
  if (tokens <= 32) return (full ? 86 : 70) * kKiB;
  return (full || (tokens <= 64 && config.splits == 1) ? 56 : 44) * kKiB;
}

/// The tokens that pass over the weight together: what L2 holds beside the weights, or enough for a square round.
int64_t band_tokens(const WeightSpec& spec) {
  return std::max<int64_t>(12 * kKiB * kKiB / (k_blocks_of(spec) * kRowBytes), 2048);
}

/// Lays out shared memory. False if the shape does not fit.
bool lay_out(Sm90Config& config, const TileShape& shape, const LinearArgs& args, const DeviceInfo& device) {
  const int block_scales = info_of(args.spec).block_scales ? kRowScaleBytes + 4 * config.tokens : 0;
  config.weights_offset = shape.depth() * config.tokens * kRowBytes;

  const bool stays = config.blocks < int64_t{config.token_tiles} * config.row_tiles * config.cluster();
  const int warps = shape.slice_warps(), values = config.tokens * shape.rows();
  const int stored = args.activation == Activation::none ? 2 * values : values;
  const int out = config.tma_store ? stored : 4 * values / warps * round_up(warps, config.splits) * shape.slices;
  const int scales = has_scales(args) ? 8 * shape.rows() + 4 * config.tokens : 0;
  const bool stages_residuals = !config.tma_store && args.residual && form_of_results(args) == PairsBecome::words;
  const int residuals =
      stages_residuals * 16 * shape.threads() * ceil_div(values / (32 * warps) / 8, config.sharers(shape));
  const int budget = shape.whole_sm() ? static_cast<int>(device.shared_memory) : half_shared_memory(device);
  PipelineLayout& pipeline = config.pipeline;
  // TMA and `wgmma` both swizzle by address, so x may begin within a period. That saves large tiles a stage.
  const int alignment = shape.dequantizes() && !shape.small_tiles ? 4 * kRowBytes : PipelineLayout::kAlignment;
  pipeline.stage_bytes = round_up(config.weights_offset + shape.weight_bytes() + block_scales, alignment);
  auto stages_beside = [&](int bytes) {
    const int room =
        (budget - bytes - scales - residuals - PipelineLayout::kBarrierBytes) & -PipelineLayout::kAlignment;
    return std::min(room / pipeline.stage_bytes, PipelineLayout::kMaxStages) / shape.slices * shape.slices;
  };
  // A block's only tile leaves by way of the pipeline's memory. Partial sums need no barrier first if they do not.
  const bool apart = stays || (shape.whole_sm() && !config.tma_store && stages_beside(out) >= 4 * shape.slices);
  pipeline.stages = stages_beside(apart ? out : 0);
  config.out_offset = apart ? round_up(pipeline.stages * pipeline.stage_bytes, PipelineLayout::kAlignment) : 0;
  config.scales_offset = std::max(config.out_offset + out, pipeline.stages * pipeline.stage_bytes);
  config.residuals_offset = config.scales_offset + scales;
  pipeline.barriers_offset = config.residuals_offset + residuals;
  // A warpgroup holds a stage until it has the next.
  return pipeline.stages >= std::max(3, 2 * shape.slices) && pipeline.shared_memory() <= budget;
}

/// The launch's use of PDL.
void settle_pdl(Sm90Config& config, const TileShape& shape, const LinearArgs& args, const DeviceInfo& device) {
  const auto neighbours = Neighbours::of(args);
  const int64_t own_k_blocks = ceil_div(k_blocks_of(args.spec), config.splits);
  // Two blocks on an SM cost most if they are long, or bound by dequantising.
  const bool is_long = neighbours.in_layer() && own_k_blocks * shape.weight_bytes() > 256 * kKiB;
  const bool lone =
      (shape.small_tiles || is_long) && config.blocks <= config.cluster() * places_for(config.cluster(), device.sms);
  config.shared_memory = std::max(config.pipeline.shared_memory(), lone ? lone_shared_memory(device) : 0);
  config.release_k_blocks = INT_MAX;
  config.pipeline.pace = pace_for(shape.weight_bytes(), config.blocks, device);
  if (shape.whole_sm()) return;

  const int in_layer = shape.small_tiles ? kDequantizeReleaseBytes : kLayerReleaseBytes;
  const int release = neighbours.in_layer() ? in_layer : release_bytes(config, args.x.shape[0], device);
  config.release_k_blocks = release * shape.depth() / shape.weight_bytes();
  // The loads of a norm or of attention's combine would queue behind these.
  config.l2_stages =
      neighbours.follows_norm || (neighbours.adds && !is_long) ? 0 : kPrefetchBytes / shape.weight_bytes();
  // Short splits of K, two to an SM, cannot afford to fill their pipelines slowly.
  const bool is_short = config.splits > 1 && config.blocks > device.sms && own_k_blocks <= 2 * config.pipeline.stages;
  if (is_short && !neighbours.in_layer() && !shape.small_tiles) config.pipeline.pace = 0;
}

/// Rules out what the cost model was not fitted to: needless padding, and splits that overfill the card.
bool plausible(const Sm90Config& config, const TileShape& shape, const LinearArgs& args, const DeviceInfo& device) {
  const int64_t tokens = args.x.shape[0], token_tiles = ceil_div(tokens, config.tokens);
  if (config.tokens > shape.least_tokens() && token_tiles * (config.tokens - kWidthStep) >= tokens) return false;
  if (config.tokens > 64 && config.tokens >= 2 * tokens) return false;
  if (token_tiles > 1 && config.tokens < (token_tiles > 2 && config.row_tiles > 4 ? 48 : 32)) return false;
  if (config.multicast != Multicast::none) return tokens > (config.multicast == Multicast::x ? 96 : config.tokens);
  return config.splits == 1 || device.batch_invariant ||
         config.blocks <= device.sms * (shape.whole_sm() || config.splits > 3 || args.residual ? 1 : 2);
}

/// Whether TMA can store the results, and the kernel has code to stage them.
bool can_tma_store(const LinearArgs& args) {
  const bool activated = args.activation != Activation::none;
  if (args.out_scale && !makes_codes(args)) return false;
  if (args.out.dtype == DType::float32 || (activated ? bool(args.residual) : bool(args.spec.gated))) return false;
  return row_bytes(args.out) % 16 == 0 && args.out.strides[0] > 0 && rows_aligned(16, args.out, args.residual);
}

/// Completes a config that has its tile and its mode. False if those do not suit the arguments.
bool complete(Sm90Config& config, const TileShape& shape, const LinearArgs& args, const DeviceInfo& device) {
  const int cluster = config.cluster();
  if (cluster > 1 && (!(device.features & feature::clusters) || cluster > device.sms)) return false;
  if (config.splits * shape.slices > ceil_div(k_blocks_of(args.spec), shape.grain())) return false;
  if (shape.slices > 1 && device.batch_invariant) return false;
  if (info_of(args.spec).block_scales && !has_one_scale(args.spec, shape.unit_rows())) return false;

  if (config.multicast != Multicast::none && !shape.may_multicast()) return false;
  if (config.multicast == Multicast::weights && shape.weight_bytes() / 2 % kRowBytes) return false;
  const bool whole_lines = shape.rows() / (args.activation == Activation::none ? 1 : 2) % kBlockK == 0;
  config.tma_store =
      config.splits * shape.slices == 1 && config.tokens > kWidthStep && whole_lines && can_tma_store(args);
  if (shape.bare() && !config.tma_store) return false;

  const int tokens = config.tokens * (config.multicast == Multicast::weights ? 2 : 1);
  config.token_tiles = static_cast<int>(ceil_div(args.x.shape[0], tokens));
  config.row_tiles = static_cast<int>(ceil_div(args.spec.n, shape.rows() * (config.multicast == Multicast::x ? 2 : 1)));
  config.band = static_cast<int>(std::min<int64_t>(band_tokens(args.spec) / tokens, config.token_tiles));
  const int64_t tiles = int64_t{config.token_tiles} * config.row_tiles;
  // As few blocks as take the same number of rounds, which leaves L2 less to hold.
  const int64_t rounds = shape.is_persistent() && config.tma_store ? ceil_div(tiles, device.sms / cluster) : 1;
  int64_t clusters = ceil_div(tiles, rounds);
  // Each is to have its turn at the last, lighter tile of tokens.
  while (shape.skips() && rounds > 1 && std::gcd(clusters, config.band) > 1 && (clusters + 1) * cluster <= device.sms)
    ++clusters;
  config.blocks = cluster * clusters;
  return lay_out(config, shape, args, device);
}

struct Splits {
  int least = 1, most = kMaxSplits;
};

/// Calls `visit(variant, config, cycles)` for the variant if it suits the arguments, or with none, for each that is
/// plausible.
template <class Visit>
void each_config(const LinearArgs& args, const DeviceInfo& device, int64_t variant, Splits splits, Visit visit) {
  int number = 0;
  const FormatInfo& format = info_of(args.spec);
  for (int index = 0; index < std::ssize(shapes_of(format)); ++index) {
    const TileShape shape = shape_of(format, index);
    for (int tokens = shape.least_tokens(); tokens <= shape.most_tokens(); tokens += kWidthStep) {
      for (int mode = 0; mode < kModes; ++mode) {
        if (++number != variant && variant) continue;
        Sm90Config config{};
        config.shape = index, config.tokens = tokens, config.splits = mode < kMaxSplits ? mode + 1 : 1;
        config.multicast = static_cast<Multicast>(std::max(mode + 1 - kMaxSplits, 0));
        if (config.splits < splits.least || config.splits > splits.most) continue;
        if (!complete(config, shape, args, device)) continue;
        if (variant || plausible(config, shape, args, device))
          visit(number, config, estimate(config, shape, args, device));
      }
    }
  }
}

std::optional<Sm90Config> search(const LinearArgs& args, const DeviceInfo& device, int64_t variant, Splits splits) {
  std::optional<Sm90Config> best;
  double fewest = 0;
  each_config(args, device, variant, splits, [&](int64_t, const Sm90Config& config, double cycles) {
    if (!best || cycles < fewest) best = config, fewest = cycles;
  });
  if (best) settle_pdl(*best, shape_of(info_of(args.spec), best->shape), args, device);
  return best;
}

/// Weights that are dequantised are bound by the SMs from few tokens on, where a last wave costs as much as a full one.
Sm90Plan with_any_tail(const Sm90Config& whole, const LinearArgs& args, const DeviceInfo& device) {
  constexpr double kLaunch = 5000;
  const FormatInfo& format = info_of(args.spec);
  if (format.mainloop != MainloopKind::dequantize) return {whole};
  auto cycles = [&](const Sm90Config& config, const LinearArgs& part) {
    return estimate(config, shape_of(format, config.shape), part, device);
  };

  // The best whole waves, if the rest went at their pace.
  LinearArgs part = args, main_part = args;
  std::optional<Sm90Config> main;
  double fewest = cycles(whole, args);
  each_config(args, device, 0, {.most = 1}, [&](int64_t, Sm90Config config, double) {
    const TileShape shape = shape_of(format, config.shape);
    // Over many waves, the estimates flatter tiles that are not persistent by more than a tail gains.
    if (shape_of(format, whole.shape).is_persistent() && !shape.is_persistent()) return;
    const int64_t places = device.sms / config.cluster(),
                  waves = int64_t{config.token_tiles} * config.row_tiles / places;
    part.spec.n = waves * places / config.token_tiles * shape.rows() * (config.multicast == Multicast::x ? 2 : 1);
    if (part.spec.n >= args.spec.n || 4 * part.spec.n < 3 * args.spec.n || !complete(config, shape, part, device))
      return;
    const double all = cycles(config, part) * args.spec.n / part.spec.n;
    if (all < fewest) main = config, main_part = part, fewest = all;
  });
  if (!main) return {whole};

  part.spec.n = args.spec.n - main_part.spec.n;
  std::optional<Sm90Config> tail = search(part, device, 0, {});
  if (!tail || cycles(*main, main_part) + kLaunch + cycles(*tail, part) > cycles(whole, args)) return {whole};
  settle_pdl(*main, shape_of(format, main->shape), main_part, device);
  tail->first_pair = static_cast<int>(main_part.spec.n / 2);
  return {*main, tail};
}

Sm90Config required(const std::optional<Sm90Config>& config, int64_t variant) {
  if (config) return *config;
  fail(Error::Kind::unsupported, "linear: variant ", variant, " was forced, but it does not suit the arguments");
}

/// What is best for decoding.
Splits invariant_splits(const LinearArgs& args, DeviceInfo device) {
  if (is_small_m_when_invariant(args.spec)) {
    const int splits = fixed_splits(args.spec, device);
    return {splits, splits};
  }
  LinearArgs decoding{.spec = args.spec};
  decoding.x.shape[0] = kWidthStep, decoding.out.dtype = DType::float32;
  device.batch_invariant = 0;
  const int splits = required(search(decoding, device, 0, {.most = most_fixed_splits(args.spec)}), 0).splits;
  return {splits, splits};
}

}  // namespace

Sm90Plan plan_sm90_gemm(const LinearArgs& args, const DeviceInfo& device, int64_t variant) {
  const Choice* choice = variant ? nullptr : tuned_choice(linear_problem, args, device);
  const int64_t tuned = choice && choice->kernel == "sm90a_linear" ? choice->variant : 0;
  // A search takes longer than a launch, and a model's layers repeat a few GEMMs.
  const WeightSpec& spec = args.spec;
  const auto key = std::tuple(&info_of(spec), is_prefetchable(spec), spec.n, spec.k, spec.gated, spec.block_rows,
                              args.x.shape[0], args.activation, has_scales(args), !args.reduce, can_tma_store(args),
                              form_of_results(args), Neighbours::of(args), device.features, device.sms,
                              device.shared_memory, device.batch_invariant, variant, tuned);
  thread_local std::array<std::pair<std::decay_t<decltype(key)>, Sm90Plan>, 16> recent{};
  thread_local size_t searches = 0;
  for (const auto& [known, plan] : recent) {
    if (known == key) return plan;
  }
  std::optional<Sm90Config> found = tuned ? search(args, device, tuned, {}) : std::nullopt;
  if (!found) found = search(args, device, variant, device.batch_invariant ? invariant_splits(args, device) : Splits{});
  const Sm90Config whole = required(found, variant);
  const bool is_free = !variant && !tuned && !device.batch_invariant && !args.reduce;
  const Sm90Plan plan = is_free ? with_any_tail(whole, args, device) : Sm90Plan{whole};
  recent[searches++ % recent.size()] = {key, plan};
  return plan;
}

std::vector<int64_t> promising_variants(const LinearArgs& args, const DeviceInfo& device) {
  constexpr size_t kMost = 12;
  std::vector<std::pair<double, int64_t>> ranked;
  each_config(args, device, 0, {},
              [&](int64_t variant, const Sm90Config&, double cycles) { ranked.emplace_back(cycles, variant); });
  std::ranges::sort(ranked);
  std::vector<int64_t> variants(std::min(ranked.size(), kMost));
  for (size_t i = 0; i < variants.size(); ++i) variants[i] = ranked[i].second;
  return variants;
}

}  // namespace wootz
