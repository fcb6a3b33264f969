#include "gemm/decode_moe/config.h"
#include "gemm/problem.h"

#include <utility>

#include "core/pipeline_layout.h"
#include "gemm/routing.h"

namespace wootz {
namespace {

/// As many as fit the smallest card's shared memory beside the most experts.
int64_t most_slots(const WeightSpec& spec) { return info_of(spec).has_group_scales() ? 512 : 1024; }

}  // namespace

bool suits_decode(const MoeArgs& args) {
  const int64_t slots = slots_of(args);
  // The grouped kernels are level with these at so many quarters of a slot for each expert.
  const int64_t quarters = info_of(args.down.spec).bits < 8 ? 8 : 3;
  return slots <= most_slots(args.down.spec) &&
         (args.x.shape[0] <= kFewTokens || 4 * slots <= quarters * experts_of(args));
}

DecodeConfig::DecodeConfig(const MoeArgs& args, Projection projection, const DeviceInfo& device) {
  const bool down = projection == Projection::down;
  const WeightSpec& spec = down ? args.down.spec : args.gate_up.spec;
  const bool small = info_of(spec).small_tiles();
  const int slots = static_cast<int>(slots_of(args)), experts = static_cast<int>(experts_of(args));
  steps = static_cast<int>(ceil_div(k_blocks_of(spec), k_blocks_per_step(small)));
  // The grouped kernels never split K.
  split_shift = device.batch_invariant ? 0 : std::bit_width(clamp<unsigned>(steps / 2, 1, kDecodeWarps)) - 1;
  // Where a warp has few steps of an item, a second round of items costs more than a smaller warp group.
  const int64_t token_items = Routing(args).token_slots * (down ? 1 : warp_tiles_of(spec));
  const int64_t warps = (down ? 1 : 2 * device.sms) * kDecodeWarps;
  while (split_shift > 0 && steps >> split_shift < 4 && token_items << split_shift > warps) --split_shift;

  const int x_lines = step_columns(spec) / kBlockK;  // As it arrives, in 16 bits.
  auto lay_out = [&] {
    const int size = 1 << group_shift, stages = kDecodeWarps * steps_in_pipeline(small);
    most_groups = std::min(slots, experts + slots / size);
    scales_offset = x_offset_of(k_blocks_per_step(small) * info_of(spec).tile_bytes) + x_lines * size * kRowBytes;
    const int scales = (info_of(spec).bits <= 8) * kWarpTileRows + info_of(spec).promotes() * kTileTokens;
    stage_bytes = round_up(scales_offset + 4 * scales + info_of(spec).group_scale_bytes, kRowBytes);
    shared_memory = stages * stage_bytes;
    auto take = [&](int bytes) { return std::exchange(shared_memory, shared_memory + round_up(bytes, 16)); };
    partial_sums = take(kDecodeWarps * size * kWarpTileRows * 4);
    slot_experts = take(2 * slots), latest_groups = take(2 * experts), group_count = take(4);
    group_experts = take(2 * most_groups), group_sizes = take(most_groups), members = take(2 * most_groups * size);
    row_scales = take(4 * std::max<int>(slots, static_cast<int>(args.x.shape[0]) * (slots > 0)));
    slot_weights = take(down ? 4 * slots : 0);
  };
  // Larger groups read a popular expert less often, but not at the price of an SM's second block.
  group_shift = std::bit_width(clamp<unsigned>(args.x.shape[0], 1, kTileTokens) - 1);
  for (lay_out(); group_shift > 0 && shared_memory > half_shared_memory(device); lay_out()) --group_shift;
  const int result_bytes = 2 * kWarpTileRows * slots;
  results = down && shared_memory + result_bytes <= half_shared_memory(device) ? shared_memory : -1;
  shared_memory += results < 0 ? 0 : result_bytes;
  blocks_per_sm = clamp(static_cast<int>((device.shared_memory + kKiB) / (shared_memory + kKiB)), 1, 2);
  // A pair has a barrier more, which pays if it saves a round of groups.
  paired = down && (device.features & feature::clusters) && 2 * warp_tiles_of(spec) <= device.sms &&
           most_groups > kDecodeWarps >> split_shift;
}

}  // namespace wootz
