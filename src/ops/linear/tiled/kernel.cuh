// The tiled product, on Hopper's `wgmma`: for more tokens than the streaming kernel takes at the speed of memory.
//
// Up to a hundred or so tokens the bound is still the time to read the weights, and x from L2. Blocks then take one
// tile and half an SM each, load weights before the dependency wait, and split K within a cluster so that tiles can be
// wide. With many tokens the bound is the tensor cores. Blocks then stay for many tiles, in pairs that share one
// operand's loads, and a tile is stored while the next is multiplied. Either way a feed fills a ring of stages for up
// to three warpgroups of consumers.
#pragma once

#include <utility>

#include "core/launch.cuh"
#include "device/paired_ring.cuh"
#include "ops/linear/tiled/feed.cuh"
#include "ops/linear/tiled/gathered_output.cuh"
#include "ops/linear/tiled/product.cuh"
#include "ops/linear/tiled/staged_output.cuh"

namespace wootz {

/// Registers move only between whole warpgroups, so where they do the feeds have one.
template <class Product>
constexpr int tiled_threads() {
  const int feeds = Product::kShape.whole_sm() ? wgmma::kWarps : 1 + Product::kBlockScaled;
  return Product::kShape.threads() + feeds * kWarp;
}

template <class Product>
WOOTZ_DEVICE void consume_tiles(const TiledParams& p, int warp) {
  const Ring ring{p.plan.ring, uniform(dynamic_shared_memory())};
  const StageRelease release(ring, Product::kShape.whole_sm() && p.plan.sharing != Sharing::none);

  TileWalk<Product> walk(p);
  const ChunkRange chunks = walk.chunks();
  const int stages = (chunks.end - chunks.first) / chunks.step;
  RingCursor at;
  Product product(p.plan, warp);

  bool woken = false;
  do {
    const Tile tile = walk.tile();
    TileFactors<Product> factors(p, tile);
    if (!std::exchange(woken, true)) ring.await_inputs();
    factors.load_inputs();
    if constexpr (!Product::kShape.bare()) {
      if (!p.plan.staged) GatheredOutput<Product>(p, tile, walk.part()).request_residuals(warp);
    }
    if (Product::kShape.skips() && tile.first_token + warp / wgmma::kWarps * kSlabRows >= p.tokens) {
      for (int left = stages; left > 0; --left, ring.advance(at))
        ring.filled(at.slot).wait(at.parity), release(at.slot);
    } else {
      product.multiply(ring, at, stages, release);
    }
    if constexpr (!Product::kShape.bare()) {
      if (!p.plan.staged) {
        GatheredOutput<Product>(p, tile, walk.part()).store(product, factors, warp);
        break;
      }
    }
    StagedOutput<Product>(p, product, tile).store(factors);
  } while (walk.next());

  if (p.plan.staged && StagedOutput<Product>::stores()) await_stores();
  release.finish();
}

template <class Product>
__global__ void __launch_bounds__(tiled_threads<Product>(), Product::kShape.whole_sm() ? 1 : 2)
    tiled_kernel(const __grid_constant__ TiledParams p) {
  constexpr TileShape kShape = Product::kShape;
  constexpr int kConsumers = kShape.groups * wgmma::kWarps;
  const int warp = warp_index();
  const bool sharing = Product::kShape.whole_sm() && p.plan.sharing != Sharing::none;
  if (warp == 0) {
    const Ring ring{p.plan.ring};
    ring.init(feed_arrivals<Product>(), sharing ? 2 * kConsumers : kConsumers);
    if (lane_index() == 0) ring.summed().init(1);
    publish_barriers();
  }
  preset_scales<Product>(p);
  __syncthreads();
  if (sharing) cluster::arrive(), cluster::wait();

  if (warp < kConsumers) {
    if constexpr (kShape.whole_sm()) wgmma::grow_to<kShape.registers()>();
    consume_tiles<Product>(p, warp);
  } else {
    if constexpr (kShape.whole_sm()) wgmma::shrink_to<kShape.groups == 2 ? 40 : 32>();
    if (warp == kConsumers) {
      feed_operands<Product>(p);
    } else if constexpr (Product::kBlockScaled) {
      if (warp == kConsumers + 1) feed_scales<Product>(p);
    }
  }
}

/// Launches `Product<plan.shape>`, of kShapes.
template <template <int> class Product, int kShapes>
void launch_tiled(Context& context, const LinearArgs& args, const TilePlan& plan) {
  auto attempt = [&]<int kIndex>() {
    if (plan.shape != kIndex) return;
    constexpr TileShape kShape = Product<kIndex>::kShape;
    const Grid grid{.blocks = plan.blocks,
                    .threads = tiled_threads<Product<kIndex>>(),
                    .shared_memory = plan.shared_memory,
                    .cluster = plan.cluster()};
    launch<tiled_kernel<Product<kIndex>>>(context, grid, TiledParams(args, plan, kShape));
  };
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) { (attempt.template operator()<kIndex>(), ...); }
  (std::make_integer_sequence<int, kShapes>());
}

// Each in a file of its own, to compile side by side.
void launch_tiled_16bit(Context& context, const LinearArgs& args, const TilePlan& plan);
void launch_tiled_fp8(Context& context, const LinearArgs& args, const TilePlan& plan);
void launch_tiled_nvfp4(Context& context, const LinearArgs& args, const TilePlan& plan);

}  // namespace wootz
