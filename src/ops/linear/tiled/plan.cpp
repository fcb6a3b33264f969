#include "ops/linear/tiled/plan.h"

#include <algorithm>
#include <optional>

#include "core/view.h"

namespace wootz {
namespace {

constexpr int kSplitModes = 4;
constexpr int kL2Bytes = 40 * kKiB;

/// Shared memory's share of the plan. False if the shape does not fit.
bool lay_out(TilePlan& plan, const TileShape& shape, const LinearArgs& args, const DeviceInfo& device) {
  const int scales = args.spec.format == WeightFormat::fp8_block ? shape.scale_bytes() : 0;
  const int out = plan.persistent ? 2 * shape.tokens() * shape.rows() : 0;
  const int factors = 8 * shape.rows() + 4 * shape.tokens();
  const int budget = shape.whole_sm ? static_cast<int>(device.shared_memory) : half_shared_memory(device);
  RingLayout& ring = plan.ring;
  ring.stage_bytes = round_up(shape.x_bytes() + shape.weight_bytes() + scales, RingLayout::kAlignment);
  ring.stages =
      std::min((budget - out - factors - RingLayout::kBarrierBytes) / ring.stage_bytes, RingLayout::kMaxStages);
  plan.out_offset = ring.stages * ring.stage_bytes;
  plan.factors_offset = plan.out_offset + out;
  ring.barriers_offset = plan.factors_offset + factors;
  plan.l2_stages = shape.whole_sm ? 0 : kL2Bytes / shape.weight_bytes();
  return ring.stages >= 3 && (plan.persistent || shape.tokens() * shape.sums_pitch() <= plan.out_offset);
}

double estimate(const TilePlan& plan, const TileShape& shape, const LinearArgs& args, const DeviceInfo& device) {
  const int64_t blocks = int64_t{plan.token_tiles} * plan.row_tiles * plan.cluster();
  const double waves =
      ceil_div(blocks, device.sms / (plan.cluster() > 2 ? 8 : 2) * (plan.cluster() > 2 ? 8 : 2) + (device.sms < 8));
  const double stages = ceil_div(ceil_div(chunks_of(args.spec), shape.depth()), plan.splits);
  const double bytes = shape.x_bytes() / (plan.sharing == Sharing::x ? 2 : 1) +
                       shape.weight_bytes() / (plan.sharing == Sharing::weights ? 2 : 1);
  const double tensor = shape.depth() * shape.tokens() * shape.rows() / 32.0;
  return waves *
         (stages * std::max(tensor, bytes / 32) + (plan.persistent ? 1000 : 2000 + shape.tokens() * shape.rows() / 8));
}

std::optional<TilePlan> candidate(int variant, const TileShape& shape, const LinearArgs& args,
                                  const DeviceInfo& device) {
  const int mode = variant % kModesPerShape;
  TilePlan plan{.shape = variant / kModesPerShape,
                .splits = mode < kSplitModes ? 1 << mode : 1,
                .sharing = static_cast<Sharing>(std::max(mode - kSplitModes, 0)),
                .persistent = mode >= kSplitModes};
  const int cluster = plan.cluster();
  if (cluster > 1 && (!(device.features & feature::clusters) || cluster > device.sms)) return {};
  if (plan.splits > ceil_div(chunks_of(args.spec), shape.depth())) return {};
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
    if (plan && (!best || plan->cycles < best->cycles)) best = plan;
  }
  if (!best)
    fail(Error::Kind::unsupported, "linear: variant ", variant, " was forced, but it does not suit the arguments");
  return *best;
}

}  // namespace wootz
