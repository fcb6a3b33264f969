#include "ops/linear/tiled/plan.h"

#include <algorithm>
#include <climits>
#include <optional>

#include "core/view.h"

namespace wootz {
namespace {

/// What a block fetches into L2 beyond its ring, before the dependency wait.
constexpr int kL2Bytes = 20 * kKiB;

/// Memory idles while sums are stored and the next kernel's x arrives, unless that kernel's weights fill the gap. If it
/// starts much earlier they only slow this one. So it starts when a block has so many bytes left to request.
int release_bytes(int64_t tokens) { return (tokens <= 32 ? 70 : 44) * kKiB; }

/// Shared memory's share of the plan. False if the shape does not fit.
bool lay_out(TilePlan& plan, const TileShape& shape, const LinearArgs& args, const DeviceInfo& device) {
  const int scales = args.spec.format == WeightFormat::fp8_block ? 4 * shape.tokens() : 0;
  const int64_t lines = round_up(args.x.shape[0], 8);
  const bool shortened = !shape.packed && plan.sharing != Sharing::x && lines < shape.tokens();
  plan.weights_offset = shortened ? static_cast<int>(lines) * kRowBytes : shape.x_bytes();
  const int out = plan.persistent ? 2 * shape.tokens() * shape.rows() : 0;
  const int factors = 8 * shape.rows() + 4 * shape.tokens();
  const int budget = shape.whole_sm ? static_cast<int>(device.shared_memory) : half_shared_memory(device);
  RingLayout& ring = plan.ring;
  ring.stage_bytes =
      round_up(std::max(plan.weights_offset + shape.weight_bytes() + scales, shape.x_bytes()), RingLayout::kAlignment);
  ring.stages =
      std::min((budget - out - factors - RingLayout::kBarrierBytes) / ring.stage_bytes, RingLayout::kMaxStages);
  plan.out_offset = ring.stages * ring.stage_bytes;
  plan.factors_offset = plan.out_offset + out;
  ring.barriers_offset = plan.factors_offset + factors;
  plan.l2_stages = shape.whole_sm ? 0 : kL2Bytes / shape.weight_bytes();
  plan.release_chunks =
      shape.whole_sm ? INT_MAX : release_bytes(args.x.shape[0]) * shape.depth() / shape.weight_bytes();
  const int sums = (shape.tokens() + (plan.splits - 1) * ceil_div(shape.tokens(), plan.splits)) * shape.sums_pitch();
  return ring.stages >= 3 && (plan.persistent || sums <= plan.out_offset);
}

/// A maximum with a rounded corner, because two bounds that are close overlap badly.
double soft_max(double a, double b, double c) {
  return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b + c * c * c * c));
}

/// In cycles, with constants fitted to an H100's times for 1 to 4,096 tokens.
double estimate(const TilePlan& plan, const TileShape& shape, const LinearArgs& args, const DeviceInfo& device) {
  struct Overhead {
    double busy, latency;  ///< For each product of 64 rows: unpacking or promotion.
  };
  const Overhead overhead = shape.packed ? Overhead{90, 240} : (is_fp8(args.spec) ? Overhead{27, 230} : Overhead{0, 0});
  constexpr double kSmBytes = 42, kL2BytesPerSm = 53, kMemoryBytesPerSm = 12;  // In a cycle.

  // Clusters lie within groups of about 16 SMs, and larger ones leave more of those unused.
  const int cluster = plan.cluster();
  const int64_t places =
      std::max<int64_t>((device.sms - (cluster > 2 ? device.sms / 32 * (cluster - 1) : 0)) / cluster, 1);
  const int64_t tiles = int64_t{plan.token_tiles} * plan.row_tiles, waves = ceil_div(tiles, places);
  const double rounds = shape.whole_sm ? waves : ceil_div(waves, 2), neighbours = waves / rounds;
  const double chunks = ceil_div(ceil_div(chunks_of(args.spec), shape.depth()), plan.splits) * shape.depth();

  // All counts up to 64 get one plan, and so one order of summation.
  const double tokens = std::min<int64_t>(shape.packed || args.x.shape[0] > 64 ? args.x.shape[0] : 64, shape.tokens());
  const double row_bytes = shape.weight_bytes() / double(shape.depth() * shape.rows());
  const double x_bytes = tokens * kRowBytes, weight_bytes = shape.rows() * row_bytes;
  const double tensor = shape.tokens() * shape.rows() / 32.0;
  const double chunk = soft_max(
      neighbours * (tensor * (is_fp8(args.spec) && shape.whole_sm && shape.slabs == 1 ? 1.08 : 1) +
                    shape.groups * shape.slabs * overhead.busy),
      tensor / shape.groups + shape.slabs * overhead.latency + 85, neighbours * (x_bytes + weight_bytes) / kSmBytes);
  const double loaded =
      x_bytes / (plan.sharing == Sharing::x ? 2 : 1) + weight_bytes / (plan.sharing == Sharing::weights ? 2 : 1);
  const double main = soft_max(rounds * chunks * chunk * (plan.sharing == Sharing::none ? 1 : 1.011),
                               tiles * cluster * chunks * loaded / (device.sms * kL2BytesPerSm),
                               chunks_of(args.spec) * args.spec.n * row_bytes / (device.sms * kMemoryBytesPerSm));

  const double sums = tokens * shape.rows() / 64;
  const double exchange =
      plan.splits == 1 ? 0 : 1400 + 14 * (plan.splits - 1) + (plan.splits > 2 ? 930 * shape.groups : 0);
  const double store = plan.persistent ? 4.5 * sums : 28 * sums / shape.groups + exchange;
  return main + rounds * store + (shape.whole_sm || waves > 1 ? 3400 : 430);
}

/// Rules out what the cost model was not fitted to: tiles of mostly padding, and splits that overfill the card.
bool plausible(const TilePlan& plan, const TileShape& shape, int64_t tokens, const DeviceInfo& device) {
  if (shape.tokens() > 64 && shape.tokens() >= 2 * tokens) return false;
  if (plan.sharing != Sharing::none) return tokens > (plan.sharing == Sharing::x ? 96 : shape.tokens());
  return plan.splits == 1 || plan.blocks <= device.sms * (shape.whole_sm || plan.splits > 3 ? 1 : 2);
}

std::optional<TilePlan> candidate(int variant, const TileShape& shape, const LinearArgs& args,
                                  const DeviceInfo& device) {
  const int mode = variant % kModesPerShape;
  TilePlan plan{.shape = variant / kModesPerShape,
                .splits = mode < kMaxSplits ? mode + 1 : 1,
                .sharing = static_cast<Sharing>(std::max(mode - kMaxSplits, 0)),
                .persistent = mode >= kMaxSplits};
  const int cluster = plan.cluster();
  if (cluster > 1 && (!(device.features & feature::clusters) || cluster > device.sms)) return {};
  if (plan.splits > ceil_div(chunks_of(args.spec), shape.depth())) return {};
  if (const WeightSpec& spec = args.spec; spec.format == WeightFormat::fp8_block) {
    if (spec.block_rows < shape.scale_rows() || (spec.gated && spec.n % shape.scale_rows())) return {};
  }
  if (plan.persistent) {
    const bool activated = args.activation != Activation::none;
    const bool whole_lines = shape.rows() / (activated ? 2 : 1) % kChunkColumns == 0;
    if (!shape.whole_sm || !vector_output(args) || !whole_lines || (activated && args.residual)) return {};
  }
  if (!lay_out(plan, shape, args, device)) return {};

  plan.token_tiles =
      static_cast<int>(ceil_div(args.x.shape[0], shape.tokens() * (plan.sharing == Sharing::weights ? 2 : 1)));
  plan.row_tiles = static_cast<int>(ceil_div(args.spec.n, shape.rows() * (plan.sharing == Sharing::x ? 2 : 1)));
  const int64_t tiles = int64_t{plan.token_tiles} * plan.row_tiles;
  // As few blocks as take the same number of rounds, which leaves L2 less to hold.
  plan.blocks = cluster * (plan.persistent ? ceil_div(tiles, ceil_div(tiles, device.sms / cluster)) : tiles);
  plan.cycles = estimate(plan, shape, args, device);
  return plan;
}

}  // namespace

bool vector_output(const LinearArgs& args) {
  const bool in_order = !args.spec.gated || args.activation != Activation::none;
  return in_order && size_of(args.out.dtype) == 2 && args.out.shape[1] % 8 == 0 && args.out.strides[0] > 0 &&
         rows_aligned(16, args.out, args.residual);
}

TilePlan plan_tiles(const LinearArgs& args, const DeviceInfo& device, int64_t variant) {
  using Shapes = std::span<const TileShape>;
  const Shapes shapes = args.spec.format == WeightFormat::nvfp4 ? Shapes(kPackedShapes) : Shapes(kRowMajorShapes);
  std::optional<TilePlan> best;
  for (int i = 0; i < std::ssize(shapes) * kModesPerShape; ++i) {
    if (variant && variant != i + 1) continue;
    const auto plan = candidate(i, shapes[i / kModesPerShape], args, device);
    if (!plan || (!variant && !plausible(*plan, shapes[plan->shape], args.x.shape[0], device))) continue;
    if (!best || plan->cycles < best->cycles) best = plan;
  }
  if (!best)
    fail(Error::Kind::unsupported, "linear: variant ", variant, " was forced, but it does not suit the arguments");
  return *best;
}

}  // namespace wootz
