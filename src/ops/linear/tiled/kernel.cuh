// The tiled product, on Hopper's `wgmma`: for more tokens than the streaming kernel takes at the speed of memory.
//
// Up to a hundred or so tokens the bound is still the time to read the weights, and x from L2. Blocks then take one
// tile and half an SM each, load weights before the dependency wait, and split K within a cluster so that tiles can be
// wide. With many tokens the bound is the tensor cores. Blocks then stay for many tiles, in pairs that share one
// operand's loads, and a tile is stored while the next is multiplied. Either way a feed fills a ring of stages for up
// to three warpgroups of consumers.
#pragma once

#include "core/launch.cuh"
#include "ops/linear/tiled/feed.cuh"
#include "ops/linear/tiled/output.cuh"
#include "ops/linear/tiled/products.cuh"

namespace wootz {

/// Registers move only between whole warpgroups, so where they do the feed has one.
constexpr int tiled_threads(const TileShape& shape) {
  return shape.groups * wgmma::kThreads + (shape.whole_sm ? wgmma::kThreads : kWarp);
}

template <class Product>
WOOTZ_DEVICE void consume_tiles(const TiledParams& p, int warp) {
  constexpr bool kWhole = Product::kShape.whole_sm;
  const Ring ring{p.plan.ring};
  const bool sharing = kWhole && p.plan.sharing != Sharing::none;
  // A stage that two blocks fill together is free once both have drained it.
  const SharedAddress elsewhere = sharing ? cluster::remote(ring.stage(0), 1 - blockIdx.x % 2) - ring.stage(0) : 0;
  auto release = [&](int slot) {
    ring.hand_back(slot);
    if (sharing && ring.drains()) cluster::signal(ring.drained(slot).address + elsewhere);
  };

  TileWalk<Product> walk(p);
  const ChunkRange chunks = walk.chunks(p.chunks);
  RingCursor at;
  Tile tile = walk.tile();
  Product product(p, chunks, warp);
  product.approach(tile);
  for (bool more = true; more;) {
    TileOutput<Product> output(p, tile);
    pdl::wait();
    output.load_inputs();
    product.multiply(ring, at, (chunks.end - chunks.first) / chunks.step, release);
    if (!kWhole || !p.plan.persistent) return output.reduce_and_store(product, walk.rank());
    if ((more = walk.next())) product.approach(tile = walk.tile());
    if constexpr (kWhole) output.store_behind(product);
  }

  if (threadIdx.x == 0) await_stores();
  __syncwarp();
  if (sharing) cluster::arrive(), cluster::wait();  // The other block may still signal this one.
}

template <class Product>
__global__ void __launch_bounds__(tiled_threads(Product::kShape), Product::kShape.whole_sm ? 1 : 2)
    tiled_kernel(const __grid_constant__ TiledParams p) {
  constexpr TileShape kShape = Product::kShape;
  constexpr int kConsumers = kShape.groups * wgmma::kWarps;
  const int warp = warp_index();
  const bool sharing = kShape.whole_sm && p.plan.sharing != Sharing::none;
  if (warp == 0) {
    const Ring ring{p.plan.ring};
    ring.init(1, sharing ? 2 * kConsumers : kConsumers);
    if (lane_index() == 0) ring.summed().init(1);
    publish_barriers();
  }
  __syncthreads();
  if (sharing) cluster::arrive(), cluster::wait();

  if (warp < kConsumers) {
    if constexpr (kShape.whole_sm) wgmma::grow_to<kShape.groups == 2 ? 232 : 160>();
    consume_tiles<Product>(p, warp);
  } else {
    if constexpr (kShape.whole_sm) wgmma::shrink_to<kShape.groups == 2 ? 40 : 32>();
    if (warp == kConsumers && elect()) feed_operands<Product>(p);
  }
}

/// Launches `Product<plan.shape>`, of kShapes.
template <template <int> class Product, int kShapes>
void launch_tiled(Context& context, const LinearArgs& args, const TilePlan& plan) {
  auto attempt = [&]<int kIndex>() {
    if (plan.shape != kIndex) return;
    constexpr TileShape kShape = Product<kIndex>::kShape;
    const Grid grid{.blocks = plan.blocks,
                    .threads = tiled_threads(kShape),
                    .shared_memory = plan.ring.shared_memory(),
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
