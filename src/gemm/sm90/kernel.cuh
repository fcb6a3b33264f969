// The sm90 GEMM, on Hopper's `wgmma`: for more tokens than the small-M kernel takes at the speed of memory.
//
// Up to a hundred or so tokens the bound is still the time to read the weights, or to dequantise them. Blocks then take
// one tile each, load weights before the PDL wait, and split K within a cluster so that tiles can be wide.
// With many tokens the bound is the tensor cores. Blocks are then persistent, in pairs that multicast one operand, and
// a tile is stored while the next is multiplied. Either way a producer fills a pipeline of stages for up to four
// warpgroups of consumers.
#pragma once

#include "device/copy.cuh"
#include "device/launch.cuh"
#include "device/pipeline.cuh"
#include "gemm/sm90/descriptors.cuh"
#include "gemm/sm90/epilogue.cuh"
#include "gemm/sm90/mainloop.cuh"
#include "gemm/sm90/params.cuh"

namespace wootz {

/// The producer, for all of a block's tiles. It is one lane, whose instructions delay a warp of each warpgroup.
template <class Mainloop, bool kPaired>
WOOTZ_DEVICE void load_operands(const Sm90GemmParams& p) {
  static constexpr TileShape kShape = Mainloop::kShape;
  const Pipeline pipeline{p.config.pipeline, uniform(dynamic_shared_memory())};
  if (!elect()) return;
  const Multicast multicast = kPaired ? p.config.multicast : Multicast::none;
  const int half = blockIdx.x % 2;
  const Eviction eviction = p.config.token_tiles > 1 ? Eviction::normal : Eviction::first;
  const bool prefetchable = is_prefetchable(p.epilogue.spec);
  TileScheduler<Mainloop> scheduler(p);
  const KRange k_blocks = scheduler.k_blocks();
  if (k_blocks.releases_at_once(p.config.release_k_blocks)) pdl::release();
  Tile tile;
  int last, x_rows;
  auto enter_tile = [&] {
    tile = scheduler.tile();
    last = tile.first_token + p.config.tokens > p.tokens;
    x_rows = tile.first_token < p.tokens ? p.x_rows[last] : 0;
  };

  auto corner = [&](int k_block, int which_half = 0) {
    return weights_corner<Mainloop>(p.epilogue.spec.gated, tile.first_pair, k_block, which_half);
  };
  auto copy_weights = [&](int slot, int k_block) {
    const SharedAddress to = pipeline.stage(slot) + p.config.weights_offset;
    if (!kShape.whole_sm() && k_blocks.releases_at(k_block, p.config.release_k_blocks)) pdl::release();
    pipeline.full(slot).arrive_expecting(kShape.weight_bytes() +
                                         kShape.depth() * kRowBytes * (x_rows << (multicast == Multicast::x)));
    if (multicast != Multicast::weights) return p.weights.copy(to, corner(k_block), pipeline.full(slot), eviction);
    p.weights.multicast(weights_half<Mainloop>(to, half), corner(k_block, half), pipeline.full(slot));
  };
  auto prefetch = [&](int k_block) {
    if (x_rows) p.x[last].prefetch();
#pragma unroll 1
    for (int i = 0; prefetchable && i < p.config.l2_stages && k_block < k_blocks.end; ++i, k_block += k_blocks.step) {
      p.weights.prefetch_to_l2(corner(k_block), eviction);
    }
  };
  auto copy_x = [&](int slot, int k_block) {
    if (kPaired && !x_rows) return;
    const int skipped = multicast == Multicast::x ? half * x_rows : 0;
#pragma unroll
    for (int i = 0; i < kShape.depth(); ++i) {
      const SharedAddress to = pipeline.stage(slot) + (i * p.config.tokens + skipped) * kRowBytes;
      const int4 from = {(k_block + i) * kRowBytes, tile.first_token + skipped, 0, 0};
      multicast == Multicast::x ? p.x[last].multicast(to, from, pipeline.full(slot))
                                : p.x[last].copy(to, from, pipeline.full(slot), Eviction::normal);
    }
  };

  enter_tile();
  PipelineState at = pipeline.fill</*kReclaims=*/false, /*kOneLane=*/true>(OwnLaunch{}, k_blocks, prefetchable,
                                                                           copy_weights, prefetch, copy_x);
  while (scheduler.next()) {
    enter_tile();
    at = pipeline.refill(at, k_blocks, copy_weights, copy_x);
  }
}

/// What ends a phase of a stage's `full` barrier.
template <class Mainloop>
constexpr int producer_arrivals() {
  return Mainloop::kBlockScaled ? 2 + 2 * Mainloop::kShape.units() : 1;
}

/// By all threads, before the block's first barrier. Scales of x that do not change along K are left to the epilogue.
template <class Mainloop>
WOOTZ_DEVICE void preset_scales(const Sm90GemmParams& p) {
  if (!Mainloop::kBlockScaled || p.scales.x || threadIdx.x >= p.config.tokens) return;
  const int own = p.config.weights_offset + Mainloop::kShape.weight_bytes() + kRowScaleBytes + 4 * threadIdx.x;
#pragma unroll 1
  for (int slot = 0; slot < p.config.pipeline.stages; ++slot) shared<float>(p.pipeline().stage(slot) + own) = 1;
}

/// By one warp. A stage has a scale for each side of each unit of rows, and then one for each token.
template <class Mainloop>
WOOTZ_DEVICE void load_scales(const Sm90GemmParams& p) {
  static constexpr TileShape kShape = Mainloop::kShape;
  const Pipeline pipeline = p.pipeline();
  const int lane = lane_index(), scales_at = p.config.weights_offset + kShape.weight_bytes();
  TileScheduler<Mainloop> scheduler(p);
  const KRange k_blocks = scheduler.k_blocks();

  const float *row_scales, *token_scales;
  int token_bytes;
  auto enter_tile = [&] {
    const Tile tile = scheduler.tile();
    const int64_t row = row_of(p.epilogue.spec, tile.first_pair + lane / 2 * (kShape.unit_rows() / 2), lane % 2);
    row_scales = p.scales.of_row(min(row, p.epilogue.spec.n - 1));
    token_scales = p.scales.x.data + tile.first_token;
    token_bytes = p.scales.x ? 4 * round_up(clamp(p.tokens - tile.first_token, 0, p.config.tokens), 4) : 0;
  };
  auto copy_weights = [&](int slot, int k_block) {
    if (lane < 2 * kShape.units()) {
      copy_float(pipeline.stage(slot) + scales_at + 4 * lane, row_scales + k_block);
      pipeline.full(slot).arrive_after_copies();
    }
  };
  auto copy_x = [&](int slot, int k_block) {
    __syncwarp();
    if (!elect()) return;
    pipeline.full(slot).arrive_expecting(token_bytes);
    if (token_bytes == 0) return;
    copy_bulk(pipeline.stage(slot) + scales_at + kRowScaleBytes, token_scales + k_block * p.scales.x.block_stride,
              token_bytes, pipeline.full(slot), Eviction::normal);
  };

  enter_tile();
  PipelineState at = pipeline.fill</*kReclaims=*/true>(
      OwnLaunch{}, k_blocks, /*prefetchable=*/true, copy_weights, [](int) {}, copy_x);
  while (scheduler.next()) {
    enter_tile();
    at = pipeline.refill</*kReclaims=*/true>(at, k_blocks, copy_weights, copy_x);
  }
  finish_copies();
}

/// Registers move only between whole warpgroups, so where they do the producers have one.
template <class Mainloop>
constexpr int sm90_gemm_threads() {
  const int producers = Mainloop::kShape.whole_sm() ? wgmma::kWarps : 1 + Mainloop::kBlockScaled;
  return Mainloop::kShape.threads() + producers * kWarp;
}

template <class Mainloop>
__global__ void __launch_bounds__(sm90_gemm_threads<Mainloop>(), Mainloop::kShape.whole_sm() ? 1 : 2)
    sm90_gemm_kernel(const __grid_constant__ Sm90GemmParams p) {
  constexpr TileShape kShape = Mainloop::kShape;
  constexpr int kConsumers = kShape.warps();
  const int warp = warp_index();
  const bool multicast = kShape.may_multicast() && p.config.multicast != Multicast::none;
  if (warp == 0) {
    const Pipeline pipeline = p.pipeline();
    pipeline.init(producer_arrivals<Mainloop>(), kShape.slice_warps() << multicast);
    if (lane_index() == 0) pipeline.reduced().init(1);
    publish_barriers();
  }
  preset_scales<Mainloop>(p);
  __syncthreads();
  if (multicast) cluster::arrive(), cluster::wait();

  if (warp < kConsumers) {
    if constexpr (kShape.whole_sm()) wgmma::grow_to<kShape.registers()>();
    consume_tiles<Mainloop, TileScheduler<Mainloop>, Sm90Epilogue<Mainloop>>(p, p.config.pipeline, multicast, warp);
  } else {
    if constexpr (kShape.whole_sm()) wgmma::shrink_to<kShape.groups == 2 ? 40 : 32>();
    if (warp == kConsumers) {
      multicast ? load_operands<Mainloop, true>(p) : load_operands<Mainloop, false>(p);
    } else if constexpr (Mainloop::kBlockScaled) {
      if (warp == kConsumers + 1) load_scales<Mainloop>(p);
    }
  }
}

struct Sm90Shapes {
  static constexpr TileShape at(const FormatInfo& format, int index) { return shape_of(format, index); }
};

template <class Format>
void launch_sm90_gemm(Context& context, const LinearArgs& args, const Sm90Config& config) {
  with_mainloop<Format, Sm90Shapes, shapes_of(Format::kInfo).size()>(args.x.dtype, config.shape, [&]<class Mainloop>() {
    const Grid grid{.blocks = config.blocks,
                    .threads = sm90_gemm_threads<Mainloop>(),
                    .shared_memory = config.shared_memory,
                    .cluster = config.cluster()};
    launch<sm90_gemm_kernel<Mainloop>>(context, grid, Sm90GemmParams(args, config, Mainloop::kShape));
  });
}

}  // namespace wootz
