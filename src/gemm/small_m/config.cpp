#include "gemm/small_m/config.h"

#include <algorithm>
#include <climits>

#include "formats/scales.h"
#include "gemm/problem.h"

namespace wootz {
namespace {

/// What a block fetches into L2 beyond its pipeline. More would take bandwidth from the kernel that is still running.
constexpr int kL2Bytes = 40 * kKiB;
/// Two for each scheduler. Only small tiles gain from more.
constexpr int kConsumers = 8;
/// Up to here, a block that is alone on its SM gains nothing from a ninth.
constexpr int kShortK = 8192;
/// One thread adds up the partial sums of a value.
constexpr int kMaxSplits = 32;
/// With deeper stages, x would take too much of the pipeline from the weights.
constexpr int kMaxLargeTileDepth = 4;
/// The warps on a warp tile, if any number of tokens is to have the same. More would not leave room for the most.
constexpr int kInvariantDepth = 2;

/// Fills in the pipeline and the rest of shared memory, for a config whose warps are set.
SmallMConfig with_pipeline(SmallMConfig t, int block_tokens, const WeightSpec& spec, int budget,
                           bool normalizes = false) {
  const bool small = info_of(spec).small_tiles(), blocked = info_of(spec).block_scales;
  constexpr int kFloat = sizeof(float), kAlignment = PipelineLayout::kAlignment;
  t.block_tokens = block_tokens;
  t.depth = t.k_warps * k_blocks_per_turn(small, block_tokens, t.split_k_blocks > 0);
  t.warp_tile_pitch = round_up(t.depth * info_of(spec).tile_bytes, kRowBytes);
  t.x_offset = round_up(t.row_warps * t.warp_tile_pitch, kAlignment);
  const int x_bytes = t.depth * x_lines_of(spec) * block_tokens * kRowBytes;
  t.scales_offset = t.x_offset + (normalizes ? 0 : x_bytes);
  const int scales = blocked ? t.depth * (t.row_warps * kWarpTileRows + round_up(block_tokens, kTileTokens)) : 0;
  const int group_scale_bytes = t.row_warps * t.depth * info_of(spec).group_scale_bytes;
  t.pipeline.stage_bytes = round_up(t.scales_offset + scales * kFloat + group_scale_bytes, kAlignment);

  // Partial sums from another block can come while the pipeline is in use. A lone block's take the pipeline's place.
  const int partials_bytes = t.row_warps * t.k_warps * block_tokens * kWarpTileRows * kFloat;
  const int64_t needed = ceil_div(ceil_div(k_blocks_of(spec), t.cluster), t.depth);
  t.resident_pitch = normalizes ? x_bytes : 0;
  const int resident = normalizes ? static_cast<int>(needed) * x_bytes + kMostNormalized * kNormWarps * kFloat : 0;
  const int room = budget - PipelineLayout::kBarrierBytes - resident - (t.cluster > 1 ? partials_bytes : 0);
  t.pipeline.stages = std::min(room / t.pipeline.stage_bytes, PipelineLayout::kMaxStages);
  const int used = static_cast<int>(std::min<int64_t>(t.pipeline.stages, needed)) * t.pipeline.stage_bytes;
  t.partials_offset = t.cluster > 1 ? used : 0;
  t.resident_offset = round_up(std::max(used, t.partials_offset + partials_bytes), 2 * kRowBytes);
  t.squares_offset = t.resident_offset + static_cast<int>(needed) * t.resident_pitch;
  t.pipeline.barriers_offset = t.resident_offset + resident;
  return t;
}

/// Settles its use of PDL.
SmallMConfig with_pdl(SmallMConfig t, const WeightSpec& spec, const DeviceInfo& device, int64_t token_blocks,
                      Neighbours neighbours) {
  const bool small = info_of(spec).small_tiles();
  const int64_t blocks = token_blocks * t.groups * t.cluster;
  const bool one_wave = neighbours.in_layer() && blocks <= device.sms;
  const bool lone = one_wave && t.cluster <= 2 && 4 * t.pipeline.shared_memory() > device.shared_memory;
  t.shared_memory = std::max(t.pipeline.shared_memory(), lone ? lone_shared_memory(device) : 0);

  // Early loads that come long before the end only slow this kernel, most of all a short one. Back to back, small
  // tiles gain from the earliest start, because dequantising leaves memory idle.
  const int block_bytes = t.row_warps * info_of(spec).tile_bytes;
  const int64_t pipelines =
      ceil_div(k_blocks_of(spec) / t.cluster * block_bytes, half_shared_memory(device) + kL2Bytes);
  const int release_bytes = neighbours.in_layer() ? kLayerReleaseBytes : (pipelines <= 2 ? kL2Bytes : 2 * kL2Bytes);
  t.release_k_blocks = (small || pipelines > 4) && !neighbours.in_layer() ? INT_MAX : release_bytes / block_bytes;

  // With over a tile of tokens, dequantising is too slow to make up for a late start.
  const bool few = t.block_tokens <= kTileTokens;
  const int pace = pace_for(t.x_offset, blocks, device);
  t.pipeline.pace = !small ? pace : (few && neighbours.in_layer() ? pace * 7 / 10 : 0);
  const int l2_bytes = !small ? (kL2Bytes + t.x_offset) / 2 : (neighbours.adds && few ? kL2Bytes / 2 : kL2Bytes);
  t.l2_stages = l2_bytes / t.x_offset;
  // The loads of a norm would queue behind these. Small tiles gain more than that from some, if they have many tokens,
  // or are long and do their own norm.
  const bool gains = small && (!few || (neighbours.normalizes && !one_wave));
  if (neighbours.follows_norm) t.l2_stages = gains ? t.l2_stages / 2 : 0;
  // So would those of attention's combine, before a GEMM that its pipeline nearly holds.
  if (neighbours.adds && !small && pipelines <= 1) t.l2_stages = 0;
  return t;
}

/// Two blocks that split K each read half of x, and the warp tiles divide twice as finely among the SMs. Larger
/// clusters fit the card less well, so they are for weights of too few rows to occupy it otherwise.
int cluster_size(const WeightSpec& spec, const DeviceInfo& device, Neighbours neighbours) {
  const int64_t warp_tiles = warp_tiles_of(spec), k_blocks = k_blocks_of(spec);
  // A short GEMM that normalises starts late, and a cluster's start would be on the critical path.
  const bool small = info_of(spec).small_tiles();
  if (small && neighbours.normalizes && warp_tiles >= device.sms && warp_tiles <= 2 * device.sms) return 1;
  if (!(device.features & feature::clusters) || k_blocks < kConsumers || device.sms < 2) return 1;
  int size = 2;
  while (size < kMaxCluster && 2 * size * warp_tiles <= device.sms && k_blocks >= 4 * size) size *= 2;
  return size;
}

/// Deals the warp tiles to clusters of `cluster` blocks, at most `most_warp_tiles` to each. The other warps split K.
/// A wave has so many `places` for blocks.
SmallMConfig with_warps(const WeightSpec& spec, int64_t token_blocks, int cluster, int most_warp_tiles, int consumers,
                        int64_t places) {
  const int64_t warp_tiles = warp_tiles_of(spec), wave = std::max<int64_t>(places / (cluster * token_blocks), 1);
  SmallMConfig t{};
  t.cluster = cluster;
  t.groups = static_cast<int>(std::min(round_up(ceil_div(warp_tiles, most_warp_tiles), wave), warp_tiles));
  t.row_warps = static_cast<int>(ceil_div(warp_tiles, t.groups));
  t.k_warps = static_cast<int>(clamp<int64_t>(k_blocks_of(spec) / cluster, 1,
                                              std::min({consumers / t.row_warps, kConsumers, kMaxSplits / cluster})));
  return t;
}

/// Whether a weight of small tiles repays two blocks on each SM, which leave no room for the next kernel until they
/// end.
bool fills_sms(const WeightSpec& spec, const DeviceInfo& device) {
  constexpr int64_t kLongTiles = 400;  // For each SM.
  const int64_t warp_tiles = warp_tiles_of(spec);
  return warp_tiles > 2 * device.sms ||
         (warp_tiles > device.sms && warp_tiles * k_blocks_of(spec) > kLongTiles * device.sms);
}

/// Dequantising is a chain of short steps, whose latency only other warps hide. So of the grids that are whole waves of
/// two blocks to an SM, this takes the one that keeps clearly the most warps at work, or else has the fewest waves.
SmallMConfig with_most_warps(const WeightSpec& spec, int cluster, const DeviceInfo& device) {
  const int64_t warp_tiles = warp_tiles_of(spec), places = 2 * device.sms;
  auto waves = [&](const SmallMConfig& t) { return ceil_div(t.groups * t.cluster, places); };
  auto at_work = [&](const SmallMConfig& t) { return double(t.k_warps * t.cluster) / waves(t); };
  const SmallMConfig first = with_warps(spec, 1, cluster, kMaxConsumers, kMaxConsumers, places);
  SmallMConfig best = first;
  for (int most = kMaxConsumers; most > 1 && warp_tiles >= places; --most) {
    const SmallMConfig unsplit = with_warps(spec, 1, 1, most, kMaxConsumers, places);
    const double margin = waves(unsplit) < waves(best) ? 1 : 1.15;
    if (waves(unsplit) <= waves(first) && at_work(unsplit) >= margin * at_work(best)) best = unsplit;
  }
  return best;
}

}  // namespace

SmallMConfig choose_small_m_config(const WeightSpec& spec, int64_t tokens, const DeviceInfo& device,
                                   Neighbours neighbours) {
  const bool few = tokens <= kSomeTokens, small = info_of(spec).small_tiles();
  const int64_t token_blocks = ceil_div(tokens, kManyTokens);
  int cluster = token_blocks == 1 && !device.batch_invariant ? cluster_size(spec, device, neighbours) : 1;
  // A warp that loads scales takes a consumer's registers.
  const bool loads_scales = info_of(spec).scales_in_mainloop();
  const bool wants_warps = small && !loads_scales && tokens <= kFewTokens && cluster <= 2 &&
                           (device.features & feature::bulk_copy) && !device.batch_invariant;
  const bool fills = wants_warps && fills_sms(spec, device);
  const int consumers =
      fills || (wants_warps && spec.k > kShortK) ? kMaxConsumers : kConsumers - (!few && loads_scales);
  // A row-major weight's rows lie apart in memory, which reads better in long runs of few rows.
  int most_warp_tiles = few && !small ? consumers / 2 : consumers;
  int64_t places = device.sms;
  if (fills) {
    const SmallMConfig best = with_most_warps(spec, cluster, device);
    cluster = best.cluster, most_warp_tiles = best.row_warps, places *= 2;
  }

  // The order of summation follows from the warps, so they are settled for the most tokens that the kernel takes.
  const int budget = few ? lesser_half_shared_memory(device) : static_cast<int>(device.shared_memory);
  const int most_tokens = tokens <= kFewTokens ? kFewTokens : (few ? kSomeTokens : kManyTokens);
  auto stages = [&](const SmallMConfig& t) { return with_pipeline(t, most_tokens, spec, budget).pipeline.stages; };
  const int invariant_depth = info_of(spec).has_group_scales() ? 1 : kInvariantDepth;
  SmallMConfig t{};
  for (int warp_tiles = most_warp_tiles; warp_tiles > 0; --warp_tiles) {
    const int wanted = device.batch_invariant ? std::min(warp_tiles, consumers / invariant_depth) : warp_tiles;
    t = with_warps(spec, token_blocks, cluster, wanted, consumers, places);
    if (device.batch_invariant) t.k_warps = std::min(t.k_warps, invariant_depth);
    if (few && !small) t.k_warps = std::min(t.k_warps, kMaxLargeTileDepth);
    while (!device.batch_invariant && t.k_warps > 1 && stages(t) < (small ? 3 : 2)) --t.k_warps;
    if (stages(t) >= 2) break;
  }
  t = with_pipeline(t, static_cast<int>(ceil_div(tokens, token_blocks)), spec, budget, neighbours.normalizes);
  return with_pdl(t, spec, device, token_blocks, neighbours);
}

SmallMConfig choose_invariant_small_m_config(const WeightSpec& spec, int64_t tokens, const DeviceInfo& device,
                                             Neighbours neighbours) {
  const bool small = info_of(spec).small_tiles();
  const int splits = fixed_splits(spec, device);
  // Only small tiles have a producer for several splits in a block.
  const int cluster = small ? std::min(splits, cluster_size(spec, device, neighbours)) : splits;
  const int k_warps = splits / cluster;
  // Beyond a warp tile for each scheduler, an SM has two blocks, and so two pipelines.
  const int64_t even_share = small ? ceil_div(warp_tiles_of(spec) * cluster, 2 * device.sms) : 0;
  const int most_warp_tiles =
      static_cast<int>(std::min<int64_t>(std::max<int64_t>(even_share, kConsumers / 2), kConsumers / k_warps));
  SmallMConfig t{};
  for (int warp_tiles = most_warp_tiles; warp_tiles > 0 && t.pipeline.stages < 2; --warp_tiles) {
    t = with_warps(spec, 1, cluster, warp_tiles, kConsumers, device.sms);
    t.k_warps = k_warps, t.split_k_blocks = small ? static_cast<int>(k_blocks_of(spec) / splits) : 0;
    t = with_pipeline(t, static_cast<int>(tokens), spec, lesser_half_shared_memory(device), neighbours.normalizes);
  }
  return with_pdl(t, spec, device, 1, neighbours);
}

}  // namespace wootz
