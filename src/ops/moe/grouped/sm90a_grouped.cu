// The stacked product on Hopper's `wgmma`, with the main loops of the tiled kernel. The bound is the time to read the
// weights, or from a few hundred rows an expert on, the tensor cores.
//
// A block stays on its SM for many tiles. A planner reads the list of tiles and passes notes to the other warps, in a
// ring of their own. Weights come through the copy engine. So does x, unless it is gathered from the tokens' rows.
// Where experts have several tiles, blocks go in pairs that share the loads of their weights.

#include "core/launch.cuh"
#include "device/paired_ring.cuh"
#include "ops/linear/tiled/dense_product.cuh"
#include "ops/linear/tiled/fp8_product.cuh"
#include "ops/linear/tiled/packed_product.cuh"
#include "ops/moe/grouped/feed.cuh"
#include "ops/moe/grouped/output.cuh"
#include "ops/moe/grouped/passes.h"
#include "ops/moe/kernels.h"
#include "ops/moe/routing.h"

namespace wootz {
namespace {

constexpr int kNotes = 3;
/// Claiming a tile and writing its note take about as long as so many stages.
constexpr int kClaimStages = 6;

template <class T>
struct Dense : DenseProduct<T, kGroupedShape> {
  using Dense::DenseProduct::DenseProduct;
};

template <bool kScaled>
struct Fp8 : Fp8Product<kGroupedShape, kScaled> {
  using Fp8::Fp8Product::Fp8Product;
};

template <bool kScaled>
struct TallFp8 : Fp8Product<kGroupedTallShape, kScaled> {
  using TallFp8::Fp8Product::Fp8Product;
};

bool takes_tall_tiles(const WeightSpec& spec) { return is_fp8(spec) && !spec.gated && spec.k <= 1024; }

template <class T>
struct Packed : PackedProduct<T, kGroupedPackedShape> {
  using Packed::PackedProduct::PackedProduct;
};

template <class T>
struct Narrow : PackedProduct<T, kGroupedNarrowShape> {
  using Narrow::PackedProduct::PackedProduct;
};

/// For each thread of a consumer, and of the other warpgroup, by the number of consumers' groups.
constexpr int kConsumerRegisters[] = {0, 0, 224, 160, 104}, kServerRegisters[] = {0, 0, 56, 32, 64};

template <class Product>
WOOTZ_DEVICE void consume_tiles(const GroupedParams& p, int warp) {
  const Ring ring{p.ring, uniform(dynamic_shared_memory())};
  const StageRelease release(ring, Pairing<Product>(p).paired);
  StageForm form = p.form;
  RingCursor at;
#pragma unroll 1
  for (NoteReader<Product> reader(p); const int count = form.tokens = reader.open(); reader.close()) {
    if (!Product::kShape.swapped() && warp / wgmma::kWarps * kSlabRows >= count) {
#pragma unroll 1
      for (int left = p.chunks; left > 0; --left, ring.advance(at))
        ring.filled(at.slot).wait(at.parity), release(at.slot);
    } else {
      if (Product::kBlockScaled) form.first_scale = p.sources ? 0 : reader.note().first % 4;
      Product product(form, warp);
      product.multiply(ring, at, ceil_div(p.chunks, Product::kShape.depth()), release);
      GroupedOutput<Product>(p, product, warp).store(reader.note(), count);
    }
  }
  await_stores();
  release.finish();
}

template <class Product>
__global__ void __launch_bounds__(Product::kShape.threads() + wgmma::kThreads, 1)
    grouped_kernel(const __grid_constant__ GroupedParams p) {
  constexpr TileShape kShape = Product::kShape;
  constexpr int kConsumers = kShape.groups * wgmma::kWarps;
  const int warp = warp_index();
  const bool paired = Pairing<Product>(p).paired;
  if (warp == 0) {
    Ring{p.ring}.init(feed_arrivals<Product>(p), paired ? 2 * kConsumers : kConsumers);
    p.note_ring().init(kNoteArrivals, kConsumers + 1 + (p.sources ? kGatherWarps : Product::kBlockScaled));
    if (lane_index() == 0) p.note_ring().summed().init(1);
    publish_barriers();
    if (elect()) p.weights.prefetch(), p.x_boxes.prefetch(), p.out_boxes.prefetch();
  }
  __syncthreads();
  if (paired) cluster::arrive(), cluster::wait();
  pdl::wait();

  if (warp < kConsumers) {
    wgmma::grow_to<kConsumerRegisters[kShape.groups]>();
    return consume_tiles<Product>(p, warp);
  }
  wgmma::shrink_to<kServerRegisters[kShape.groups]>();
  if (warp < kConsumers + kGatherWarps) {
    if (serves_first_product(kShape) && p.sources) return feed_gathered<Product>(p, threadIdx.x - kShape.threads());
    if (Product::kBlockScaled && warp == kConsumers) feed_scales<Product>(p);
  } else if (warp == kConsumers + kGatherWarps) {
    feed_boxes<Product>(p);
    pdl::release();
  } else {
    plan_tiles<Product>(p);
  }
}

/// Blocks of a pair wait for each other, which pays where most experts have several tiles.
bool takes_pairs(const GroupedProduct& product, const TileShape& shape, const DeviceInfo& device) {
  const int64_t rows = product.args.out.shape[0], experts = product.args.weight.shape[0];
  return may_pair(shape) && (device.features & feature::clusters) && device.sms > 1 &&
         rows >= 2 * shape.most_tokens() * experts;
}

void multiply(Context& context, const GroupedProduct& product) {
  auto run = [&]<class Product>() {
    const GroupedParams p(product, Product::kShape, sizeof(NoteOf<Product>), context.info());
    const int64_t products = product.tiles.most * p.row_tiles.value();
    if (products > INT_MAX / 2) fail(Error::Kind::unsupported, "moe: there may be ", products, " tiles, over 2^30");
    const int cluster = 1 + p.paired;
    const Grid grid{.blocks = cluster * std::min(ceil_div(products, cluster), context.info().sms / cluster),
                    .threads = Product::kShape.threads() + wgmma::kThreads,
                    .shared_memory = p.shared_memory,
                    .cluster = cluster};
    launch<grouped_kernel<Product>>(context, grid, p);
  };
  const WeightFormat format = product.args.spec.format;
  const bool tall = takes_tall_tiles(product.args.spec);
  if (format == WeightFormat::fp8_block) return tall ? run.operator()<TallFp8<true>>() : run.operator()<Fp8<true>>();
  if (format == WeightFormat::fp8) return tall ? run.operator()<TallFp8<false>>() : run.operator()<Fp8<false>>();
  with_16bit_type(product.args.x.dtype, [&]<class T>() {
    if (format != WeightFormat::nvfp4) return run.operator()<Dense<T>>();
    product.tile_tokens <= kGroupedNarrowShape.width ? run.operator()<Narrow<T>>() : run.operator()<Packed<T>>();
  });
}

}  // namespace

GroupedParams::GroupedParams(const GroupedProduct& product, const TileShape& shape, int note_bytes,
                             const DeviceInfo& device)
    : scales(product.args.weight, product.args.weight_scales, product.args.spec),
      list(product.tiles),
      paired(takes_pairs(product, shape, device)),
      row_tiles(ceil_div(product.args.spec.n, shape.rows())),
      chunks(static_cast<int>(chunks_of(product.args.spec))),
      gated(product.args.spec.gated),
      sources(product.sources),
      x(data_of<const char>(product.args.x)),
      x_pitch(static_cast<int>(row_pitch(product.args.x))),
      x_bytes(static_cast<int>(row_bytes(product.args.x))),
      x_scales(product.args.x_scales),
      gate(product.gate),
      out(bytes_of(product.args.out)),
      out_bytes(static_cast<int>(row_pitch(product.args.out))),
      pair_bytes(static_cast<int>(size_of(product.args.out.dtype)) * (gate.activation == Activation::none ? 2 : 1)),
      dtype(product.dtype),
      out_scales(product.out_scales),
      power_of_two(product.args.spec.power_of_two),
      form{product.tile_tokens, shape.depth() * product.tile_tokens * kRowBytes},
      notes{kNotes, note_bytes, kNotes * note_bytes + kPieceBytes} {  // With room for `claim_address`.
  const LinearArgs& args = product.args;
  const int stages_of_tile = ceil_div(chunks, shape.depth());
  claimed = stages_of_tile >= 2 * kClaimStages ? product.claimed : nullptr;
  claim_chunk = claimed ? (stages_of_tile - kClaimStages) * shape.depth() : -1;
  weights = map_weights(select(args.weight, 0, 0), args.spec, shape.rows() / (1 + paired), shape.depth(),
                        {args.weight.shape[0], row_pitch(args.weight)});
  x_boxes = sources ? weights : map_rows(args.x, box_rows(shape));
  // A box is wider than what it is stored to, so the padding of staged rows is dropped.
  const int team_bytes = team_pairs(shape) * pair_bytes;
  out_boxes =
      TensorMap(args.out.data, std::min(team_bytes, out_bytes),
                {{std::max(out_bytes / team_bytes, 1), team_bytes}, {args.out.shape[0], out_bytes, kStoredRows}, {}},
                /*swizzle=*/false, staging_pitch(shape, pair_bytes));

  const int scale_bytes =
      args.spec.format == WeightFormat::fp8_block ? kRowScaleBytes + 4 * form.tokens + kPieceBytes : 0;
  const int staging = shape.rows() / 2 / team_pairs(shape) * form.tokens * staging_pitch(shape, pair_bytes);
  const int others = staging + round_up(notes.shared_memory(), 16) + RingLayout::kBarrierBytes;
  ring.stage_bytes = round_up(form.weights_offset + shape.weight_bytes() + scale_bytes, RingLayout::kAlignment);
  // A pair has one place for its claims, so a lap of its ring must end before the next one: see `claim`.
  ring.stages = std::min((static_cast<int>(device.shared_memory) - others) / ring.stage_bytes,
                         paired ? kClaimStages : RingLayout::kMaxStages);
  staging_offset = ring.stages * ring.stage_bytes;
  notes_offset = staging_offset + staging;
  ring.barriers_offset = notes_offset + round_up(notes.shared_memory(), 16);
  shared_memory = ring.shared_memory();
}

void sm90a_grouped_moe(Context& context, const MoeArgs& args) {
  // A smaller tile leaves more of the ring to the weights. It should still hold most experts' rows.
  const int64_t likely = std::min(2 * slots_of(args) / std::max<int64_t>(experts_of(args), 1) + 8, args.x.shape[0]);
  const WeightSpec& first = args.gate_up.spec;
  auto rule_for = [&](const WeightSpec& spec) -> TileRule {
    const TileShape& shape = spec.format == WeightFormat::nvfp4
                                 ? kGroupedPackedShape
                                 : (takes_tall_tiles(spec) ? kGroupedTallShape : kGroupedShape);
    const int box = box_rows(shape), most = context.info().shared_memory < 200 * kKiB ? box : shape.most_tokens();
    return {shape.swapped() ? kWidthStep : kSlabRows,
            static_cast<int>(clamp<int64_t>(round_up(likely, box), box, most))};
  };
  // Threads that gather slow the tensor cores by a sixth. Where those are the bound, a copy of x soon repays itself.
  const bool gathers = first.n <= (is_fp8(first) ? 1536 : 512) || slots_of(args) < 128 * experts_of(args);
  run_grouped(context, args,
              {.rules = {rule_for(first), rule_for(args.down.spec)},
               .gathers = gathers,
               .quantizes = true,
               .multiply = multiply});
}

}  // namespace wootz
