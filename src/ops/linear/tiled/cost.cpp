#include "ops/linear/tiled/cost.h"

#include <cmath>

namespace wootz {
namespace {

// Bytes in a cycle: into one SM, and an SM's share of what L2 and memory give to all.
constexpr double kSmBytes = 74, kL2Bytes = 49, kMemoryBytes = 13;

/// From handing a stage back to having it filled.
constexpr double kRefill = 1400;

/// A maximum with a rounded corner, because two bounds that are close overlap badly.
template <class... Bounds>
double soft_max(Bounds... bounds) {
  return std::sqrt(std::sqrt(((bounds * bounds * bounds * bounds) + ...)));
}

/// What unpacking or promotion adds to one slab's product with one chunk.
struct Overhead {
  double rate = 1;      ///< A factor on the tensor cores' time.
  double busy = 0;      ///< Cycles that no other warpgroup can use.
  double latency = 0;   ///< Cycles that one can.
  double lockstep = 1;  ///< A factor for two blocks that share an operand, and so wait for each other.
};

Overhead overhead_of(const TileShape& shape, const WeightSpec& spec) {
  constexpr double kLatency = 85, kLockstep = 1.057;
  if (shape.packed()) return {1, 86, kLatency, kLockstep};
  if (!is_fp8(spec)) return {shape.groups > 2 ? 1.2 : 1};  // Its ring is short.
  if (!shape.swapped()) return {1.093, 0, kLatency, kLockstep};
  return {spec.format == WeightFormat::fp8_block ? 1.52 : 1, 29, kLatency, kLockstep};
}

}  // namespace

int64_t places_for(int cluster, int64_t sms) {
  const int64_t unused = cluster > 2 ? std::max(sms / 26 * (cluster - 1), sms / 10) : 0;
  return std::max<int64_t>((sms - unused) / cluster, 1);
}

double estimate(const TilePlan& plan, const TileShape& shape, const LinearArgs& args, const DeviceInfo& device) {
  const int64_t tiles = int64_t{plan.token_tiles} * plan.row_tiles;
  const int64_t waves = ceil_div(tiles, places_for(plan.cluster(), device.sms));
  const double rounds = shape.whole_sm() ? waves : ceil_div(waves, 2);
  // Where SMs are left empty, some come to hold two blocks of the next launch.
  const bool sparse = !shape.whole_sm() && waves == 1 && 11 * plan.blocks < 10 * device.sms;
  const double neighbours = waves / rounds + (sparse ? 0.13 : 0);

  const int64_t all_tokens = round_up(args.x.shape[0], kWidthStep);
  const double tokens = std::min<int64_t>(all_tokens, plan.tokens);
  const double x_bytes = tokens * kRowBytes, weight_bytes = shape.weight_bytes() / double(shape.depth());
  double tensor = plan.tokens * shape.rows() / 32.0;
  if (shape.skips() && waves > 1 && plan.sharing != Sharing::weights) {
    tensor *= ceil_div(all_tokens, kSlabRows) / double(shape.groups * plan.token_tiles);
  }
  const Overhead overhead = overhead_of(shape, args.spec);
  const double chunk =
      soft_max(neighbours * (tensor * overhead.rate + shape.groups * shape.slabs * overhead.busy),
               tensor / shape.groups + shape.slabs * overhead.latency, neighbours * (x_bytes + weight_bytes) / kSmBytes,
               kRefill / ((plan.ring.stages - 1) * shape.depth()));

  const double chunks = ceil_div(ceil_div(chunks_of(args.spec), shape.depth()), plan.splits) * shape.depth();
  const double loaded =
      x_bytes / (plan.sharing == Sharing::x ? 2 : 1) + weight_bytes / (plan.sharing == Sharing::weights ? 2 : 1);
  const double lockstep = plan.sharing == Sharing::none ? 1 : overhead.lockstep;
  const double main =
      soft_max(rounds * chunks * chunk * lockstep, tiles * plan.cluster() * chunks * loaded / (device.sms * kL2Bytes));
  double memory = chunks_of(args.spec) * args.spec.n * weight_bytes / shape.rows() / (device.sms * kMemoryBytes);
  if (plan.token_tiles > 1) memory *= 1.15;  // L2 does not catch every second reading.
  // Too few rings do not keep it busy. With the fewest tokens, any empty SM delays the next kernel's start.
  const int64_t enough = all_tokens == kWidthStep ? device.sms : device.sms * 5 / 6;
  if (!shape.whole_sm() && plan.blocks < enough) memory *= 1.06;
  // Nor do short rings, once some SMs are down to one.
  if (!shape.whole_sm() && !is_quantized(args.spec) && plan.blocks > device.sms && plan.ring.stages < 5) memory *= 1.08;

  const double sent = tokens * shape.rows() * sizeof(float) * (plan.splits - 1) / plan.splits;
  const double restart = !shape.whole_sm() ? 540 : (shape.lasts() && plan.staged ? 0 : 5000);
  const double between = rounds * (sent > 0 ? 1700 + sent / 18 : 0) + (rounds - 1) * restart;
  // Memory serves the next kernel during the start and the end of blocks that leave room for it.
  if (!shape.whole_sm()) return soft_max(main + between + (plan.blocks > device.sms ? 2500 : 1400), memory);
  return soft_max(main, memory) + between + (shape.packed() ? 3100 : 3900);
}

}  // namespace wootz
