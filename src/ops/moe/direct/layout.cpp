#include "ops/moe/direct/layout.h"

#include <utility>

#include "core/ring_layout.h"
#include "ops/linear/streaming/tiling.h"
#include "ops/moe/routing.h"

namespace wootz {
namespace {

/// As many as fit the smallest card's shared memory beside the most experts.
constexpr int64_t kMaxSlots = 256;
static int knob(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

}  // namespace

bool suits_direct(const MoeArgs& args) {
  const int64_t slots = slots_of(args);
  return slots <= knob("S", kMaxSlots) && (args.x.shape[0] <= kFewTokens || slots <= 4 * experts_of(args));
}

DirectLayout::DirectLayout(const MoeArgs& args, Projection projection, const DeviceInfo& device) {
  const bool down = projection == Projection::down;
  const WeightSpec& spec = down ? args.down.spec : args.gate_up.spec;
  const bool packed = spec.format == WeightFormat::nvfp4;
  const int slots = static_cast<int>(slots_of(args)), experts = static_cast<int>(experts_of(args));
  steps = static_cast<int>(ceil_div(chunks_of(spec), chunks_per_step(packed)));
  team_shift = std::bit_width(clamp<unsigned>(steps / knob("T", 1), 1, kDirectWarps)) - 1;

  auto lay_out = [&] {
    const int size = 1 << group_shift, stages = kDirectWarps * steps_in_ring(packed);
    most_groups = std::min(slots, experts + slots / size);
    stage_bytes = chunks_per_step(packed) * chunk_bytes(packed) + (is_quantized(spec) ? 2 : 1) * size * kRowBytes;
    shared_memory = stages * stage_bytes;
    auto take = [&](int bytes) { return std::exchange(shared_memory, shared_memory + round_up(bytes, 16)); };
    step_scales = take(is_quantized(spec) ? stages * kStepScaleBytes : 0);
    partial_sums = take(kDirectWarps * size * kStripRows * 4);
    slot_experts = take(2 * slots), latest_groups = take(2 * experts), group_count = take(4);
    group_experts = take(2 * most_groups), group_sizes = take(most_groups), members = take(2 * most_groups * size);
    row_scales = take(4 * std::max<int>(slots, static_cast<int>(args.x.shape[0]) * (slots > 0)));
    slot_weights = take(down ? 4 * slots : 0), results = take(down ? 2 * kStripRows * slots : 0);
  };
  // Larger groups read a popular expert less often, but not at the price of an SM's second block.
  group_shift = std::bit_width(clamp<unsigned>(args.x.shape[0], 1, knob("G", kTileTokens)) - 1);
  for (lay_out(); group_shift > 0 && shared_memory > half_shared_memory(device); lay_out()) --group_shift;
  blocks_per_sm = clamp(static_cast<int>((device.shared_memory + kKiB) / (shared_memory + kKiB)), 1, knob("B", 2));
}

}  // namespace wootz
