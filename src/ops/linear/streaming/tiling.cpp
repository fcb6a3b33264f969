#include "ops/linear/streaming/tiling.h"

#include <algorithm>
#include <climits>

#include "ops/linear/fixed_order.h"
#include "ops/linear/scales.h"

namespace wootz {
namespace {

/// What a block fetches into L2 beyond its ring. More would take bandwidth from the kernel that is still running.
constexpr int kL2Bytes = 40 * kKiB;
/// One thread adds up the partial sums of a value.
constexpr int kMaxParts = 32;
/// With deeper stages, x would take too much of the ring from the weights.
constexpr int kMaxUnpackedDepth = 4;
/// The warps on a strip, if any number of tokens is to have the same. More would not leave room for the most.
constexpr int kInvariantDepth = 2;

/// Fills in the ring and the rest of shared memory, for a tiling whose warps are set.
Tiling with_ring(Tiling t, int block_tokens, const WeightSpec& spec, int budget, bool normalizes = false) {
  const bool packed = spec.format == WeightFormat::nvfp4, blocked = spec.format == WeightFormat::fp8_block;
  constexpr int kFloat = sizeof(float), kAlignment = RingLayout::kAlignment;
  t.block_tokens = block_tokens;
  t.depth = t.k_warps * chunks_per_turn(packed, block_tokens, t.part_chunks > 0);
  t.x_offset = round_up(t.row_warps * t.depth * chunk_bytes(packed), kAlignment);
  const int x_bytes = t.depth * x_lines_of(spec) * block_tokens * kRowBytes;
  t.scales_offset = t.x_offset + (normalizes ? 0 : x_bytes);
  const int scales = blocked ? t.depth * (t.row_warps * kStripRows + round_up(block_tokens, kTileTokens)) : 0;
  const int group_scale_bytes = spec.format == kNvfp4Rows ? t.row_warps * t.depth * kGroupScaleBytes : 0;
  t.ring.stage_bytes = round_up(t.scales_offset + scales * kFloat + group_scale_bytes, kAlignment);

  // Sums from another block can come while the ring is in use. A lone block's take the ring's place.
  const int sums_bytes = t.row_warps * t.k_warps * block_tokens * kStripRows * kFloat;
  const int64_t needed = ceil_div(ceil_div(chunks_of(spec), t.cluster), t.depth);
  t.resident_pitch = normalizes ? x_bytes : 0;
  const int resident = normalizes ? static_cast<int>(needed) * x_bytes + kMostNormalized * kNormWarps * kFloat : 0;
  const int room = budget - RingLayout::kBarrierBytes - resident - (t.cluster > 1 ? sums_bytes : 0);
  t.ring.stages = std::min(room / t.ring.stage_bytes, RingLayout::kMaxStages);
  const int used = static_cast<int>(std::min<int64_t>(t.ring.stages, needed)) * t.ring.stage_bytes;
  t.sums_offset = t.cluster > 1 ? used : 0;
  t.resident_offset = round_up(std::max(used, t.sums_offset + sums_bytes), 2 * kRowBytes);
  t.squares_offset = t.resident_offset + static_cast<int>(needed) * t.resident_pitch;
  t.ring.barriers_offset = t.resident_offset + resident;
  return t;
}

/// Settles how it overlaps with the kernels before and after it.
Tiling with_overlap(Tiling t, const WeightSpec& spec, const DeviceInfo& device, int64_t token_blocks,
                    Neighbours neighbours) {
  const bool packed = spec.format == WeightFormat::nvfp4;
  const int64_t blocks = token_blocks * t.groups * t.cluster;
  const bool one_wave = neighbours.in_layer() && blocks <= device.sms;
  const bool lone = one_wave && t.cluster <= 2 && 4 * t.ring.shared_memory() > device.shared_memory;
  t.shared_memory = std::max(t.ring.shared_memory(), lone ? lone_shared_memory(device) : 0);

  // Early loads that come long before the end only slow this kernel, most of all a short one. Packed weights gain from
  // the earliest start, because unpacking leaves memory idle.
  const int block_bytes = t.row_warps * chunk_bytes(packed);
  const int64_t rings = ceil_div(chunks_of(spec) / t.cluster * block_bytes, half_shared_memory(device) + kL2Bytes);
  const int release_bytes = neighbours.in_layer() ? kLayerReleaseBytes : (rings <= 2 ? kL2Bytes : 2 * kL2Bytes);
  t.release_chunks = packed || (rings > 4 && !neighbours.in_layer()) ? INT_MAX : release_bytes / block_bytes;

  t.ring.pace = !packed || (one_wave && t.block_tokens <= kMostNormalized) ? pace_for(t.x_offset, blocks, device) : 0;
  const int l2_bytes = !packed ? (kL2Bytes + t.x_offset) / 2 : kL2Bytes / (neighbours.adds ? 2 : 1);
  t.l2_stages = l2_bytes / t.x_offset;
  // The loads of a norm would queue behind these. A long product that does its own gains more than that from some.
  if (neighbours.follows_norm) t.l2_stages = neighbours.normalizes && packed && !one_wave ? t.l2_stages / 2 : 0;
  // So would those of attention's merge, before a product that its ring nearly holds.
  if (neighbours.adds && !packed && rings <= 1) t.l2_stages = 0;
  return t;
}

/// Two blocks that split K each read half of x, and the strips divide twice as finely among the SMs. Larger clusters
/// fit the card less well, so they are for weights of too few rows to occupy it otherwise.
int cluster_size(const WeightSpec& spec, const DeviceInfo& device, Neighbours neighbours) {
  const int64_t strips = strips_of(spec), chunks = chunks_of(spec);
  // A short product that normalises starts late, and a cluster's start would be on the critical path.
  const bool packed = spec.format == WeightFormat::nvfp4;
  if (packed && neighbours.normalizes && strips >= device.sms && strips <= 2 * device.sms) return 1;
  if (!(device.features & feature::clusters) || chunks < kMaxConsumers || device.sms < 2) return 1;
  int size = 2;
  while (size < kMaxCluster && 2 * size * strips <= device.sms && chunks >= 4 * size) size *= 2;
  return size;
}

/// Deals the strips to clusters of `cluster` blocks, at most `most_strips` to each. The other warps split K.
Tiling with_warps(const WeightSpec& spec, int64_t token_blocks, int cluster, int most_strips, int consumers,
                  int64_t sms) {
  const int64_t strips = strips_of(spec), wave = std::max<int64_t>(sms / (cluster * token_blocks), 1);
  Tiling t{};
  t.cluster = cluster;
  t.groups = static_cast<int>(std::min(round_up(ceil_div(strips, most_strips), wave), strips));
  t.row_warps = static_cast<int>(ceil_div(strips, t.groups));
  t.k_warps = static_cast<int>(
      clamp<int64_t>(chunks_of(spec) / cluster, 1, std::min(consumers / t.row_warps, kMaxParts / cluster)));
  return t;
}

}  // namespace

Tiling choose_tiling(const WeightSpec& spec, int64_t tokens, const DeviceInfo& device, Neighbours neighbours) {
  const bool few = tokens <= kSomeTokens, packed = spec.format == WeightFormat::nvfp4;
  const int64_t token_blocks = ceil_div(tokens, kManyTokens);
  const int cluster = token_blocks == 1 && !device.batch_invariant ? cluster_size(spec, device, neighbours) : 1;
  // A warp that feeds scales takes a consumer's registers.
  const int consumers = !few && has_block_scales(spec) ? kMaxConsumers - 1 : kMaxConsumers;
  // Unpacked rows lie apart in memory, which reads better in long runs of few rows.
  const int most_strips = few && !packed ? consumers / 2 : consumers;

  // The order of summation follows from the warps, so they are settled for the most tokens that the kernel takes.
  const int budget = few ? lesser_half_shared_memory(device) : static_cast<int>(device.shared_memory);
  const int most_tokens = tokens <= kFewTokens ? kFewTokens : (few ? kSomeTokens : kManyTokens);
  auto stages = [&](const Tiling& t) { return with_ring(t, most_tokens, spec, budget).ring.stages; };
  const int invariant_depth = spec.format == kNvfp4Rows ? 1 : kInvariantDepth;
  Tiling t{};
  for (int strips = most_strips; strips > 0; --strips) {
    const int wanted = device.batch_invariant ? std::min(strips, consumers / invariant_depth) : strips;
    t = with_warps(spec, token_blocks, cluster, wanted, consumers, device.sms);
    if (device.batch_invariant) t.k_warps = std::min(t.k_warps, invariant_depth);
    if (few && !packed) t.k_warps = std::min(t.k_warps, kMaxUnpackedDepth);
    while (!device.batch_invariant && t.k_warps > 1 && stages(t) < (packed ? 3 : 2)) --t.k_warps;
    if (stages(t) >= 2) break;
  }
  t = with_ring(t, static_cast<int>(ceil_div(tokens, token_blocks)), spec, budget, neighbours.normalizes);
  return with_overlap(t, spec, device, token_blocks, neighbours);
}

Tiling choose_invariant_tiling(const WeightSpec& spec, int64_t tokens, const DeviceInfo& device,
                               Neighbours neighbours) {
  const bool packed = spec.format == WeightFormat::nvfp4;
  const int parts = fixed_parts(spec, device);
  // Only packed weights have a feed for several parts in a block.
  const int cluster = packed ? std::min(parts, cluster_size(spec, device, neighbours)) : parts;
  const int k_warps = parts / cluster;
  // Beyond a strip for each scheduler, an SM has two blocks, and so two rings.
  const int64_t even_share = packed ? ceil_div(strips_of(spec) * cluster, 2 * device.sms) : 0;
  const int most_strips =
      static_cast<int>(std::min<int64_t>(std::max<int64_t>(even_share, kMaxConsumers / 2), kMaxConsumers / k_warps));
  Tiling t{};
  for (int strips = most_strips; strips > 0 && t.ring.stages < 2; --strips) {
    t = with_warps(spec, 1, cluster, strips, kMaxConsumers, device.sms);
    t.k_warps = k_warps, t.part_chunks = packed ? static_cast<int>(chunks_of(spec) / parts) : 0;
    t = with_ring(t, static_cast<int>(tokens), spec, lesser_half_shared_memory(device), neighbours.normalizes);
  }
  return with_overlap(t, spec, device, 1, neighbours);
}

}  // namespace wootz
