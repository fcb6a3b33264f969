#include "ops/linear/tiling.h"

#include <algorithm>

namespace wootz {
namespace {

constexpr int kKiB = 1024;
constexpr int kMaxStages = 16;
constexpr int kBarrierBytes = (2 * kMaxStages + 1) * 8;
/// The copy engine's swizzle repeats after so many bytes.
constexpr int kAlignment = kKiB;
/// What a block fetches into L2 beyond its ring. More would take bandwidth from the kernel that is still running.
constexpr int kL2Bytes = 40 * kKiB;
constexpr int kMinStages = 3;

/// Half an SM, so that the next kernel can load its weights into the other half, unless that leaves too short a ring.
int shared_budget(const DeviceInfo& device, bool few_tokens) {
  const int whole = static_cast<int>(device.shared_memory), half = (whole - kKiB) / 2;  // CUDA keeps 1 KiB a block.
  return few_tokens && half >= 80 * kKiB ? half : whole;
}

/// Fills in the ring and the rest of shared memory, for a tiling whose warps are set.
Tiling with_ring(Tiling t, int block_tokens, const WeightSpec& spec, int budget) {
  const bool quantized = spec.format == WeightFormat::nvfp4;
  t.block_tokens = block_tokens;
  t.depth = t.k_warps * chunks_per_turn(quantized, block_tokens);
  t.x_offset = round_up(t.row_warps * t.depth * chunk_bytes(quantized), kAlignment);
  t.stage_bytes = t.x_offset + round_up(t.depth * block_tokens * kRowBytes, kAlignment);

  // Sums from another block can come while the ring is in use. A lone block's take the ring's place.
  const int sums_bytes = t.row_warps * t.k_warps * block_tokens * 2 * kStripPairs * static_cast<int>(sizeof(float));
  const int room = budget - kBarrierBytes - (t.cluster > 1 ? sums_bytes : 0);
  t.stages = std::min(room / t.stage_bytes, kMaxStages);
  const int64_t needed = ceil_div(ceil_div(chunks_of(spec), t.cluster), t.depth);
  const int used = static_cast<int>(std::min<int64_t>(t.stages, needed));
  t.sums_offset = t.cluster > 1 ? used * t.stage_bytes : 0;
  t.barriers_offset = std::max(used * t.stage_bytes, t.sums_offset + sums_bytes);
  t.shared_memory = t.barriers_offset + kBarrierBytes;
  t.l2_stages = kL2Bytes / t.x_offset;
  return t;
}

}  // namespace

Tiling choose_tiling(const WeightSpec& spec, int64_t tokens, const DeviceInfo& device) {
  const bool few = tokens <= kFewTokens;
  const int64_t strips = strips_of(spec), chunks = chunks_of(spec);
  // 16-bit rows lie apart in memory, which reads better in long runs of few rows.
  const int most_strips = few && spec.format != WeightFormat::nvfp4 ? kMaxConsumers / 2 : kMaxConsumers;

  Tiling t{};
  // Two blocks that split K each read half of x, and the strips divide twice as finely among the SMs.
  t.cluster = few && (device.features & feature::clusters) && chunks >= kMaxConsumers && device.sms > 1 ? 2 : 1;
  const int64_t token_blocks = ceil_div(tokens, kManyTokens);
  const int64_t wave = std::max<int64_t>(device.sms / (t.cluster * token_blocks), 1);
  t.groups = static_cast<int>(std::min(round_up(ceil_div(strips, most_strips), wave), strips));
  t.row_warps = static_cast<int>(ceil_div(strips, t.groups));

  // The other warps split K, as far as the ring keeps three stages. The order of summation follows from `k_warps`, so
  // that is settled for the most tokens that the kernel takes.
  const int budget = shared_budget(device, few), most_tokens = few ? kFewTokens : kManyTokens;
  t.k_warps = static_cast<int>(clamp<int64_t>(chunks / t.cluster, 1, kMaxConsumers / t.row_warps));
  while (t.k_warps > 1 && with_ring(t, most_tokens, spec, budget).stages < kMinStages) --t.k_warps;
  return with_ring(t, static_cast<int>(ceil_div(tokens, token_blocks)), spec, budget);
}

}  // namespace wootz
