// The tiled kernel's feeds, which take the ring through all of a block's tiles.
#pragma once

#include "device/copy.cuh"
#include "ops/linear/tiled/maps.cuh"
#include "ops/linear/tiled/params.cuh"

namespace wootz {

/// By one warp, so that addresses stay in uniform registers.
template <class Product>
WOOTZ_DEVICE void feed_operands(const TiledParams& p) {
  static constexpr TileShape kShape = Product::kShape;
  const Ring ring{p.plan.ring, uniform(dynamic_shared_memory())};
  const Sharing sharing = kShape.whole_sm() ? p.plan.sharing : Sharing::none;
  const int half = blockIdx.x % 2;
  const Eviction eviction = p.plan.token_tiles > 1 ? Eviction::normal : Eviction::first;
  const bool at_rest = p.epilogue.spec.format != WeightFormat::plain;
  TileWalk<Product> walk(p);
  const ChunkRange chunks = walk.chunks();
  if (chunks.releases_at_once(p.plan.release_chunks)) pdl::release();
  Tile tile;
  int last, x_rows;
  auto enter_tile = [&] {
    tile = walk.tile();
    last = tile.first_token + p.plan.tokens > p.tokens;
    x_rows = tile.first_token < p.tokens ? p.x_rows[last] : 0;
  };

  auto corner = [&](int chunk, int which_half = 0) {
    return weights_corner<Product>(p.epilogue.spec.gated, tile.first_pair, chunk, which_half);
  };
  auto copy_weights = [&](int slot, int chunk) {
    const SharedAddress to = ring.stage(slot) + p.plan.weights_offset;
    if (chunks.releases_at(chunk, p.plan.release_chunks)) pdl::release();
    if (!elect()) return;
    ring.filled(slot).arrive_expecting(kShape.weight_bytes() +
                                       kShape.depth() * kRowBytes * (x_rows << (sharing == Sharing::x)));
    if (sharing != Sharing::weights) return p.weights.copy(to, corner(chunk), ring.filled(slot), eviction);
    p.weights.copy_to_both(weights_half<Product>(to, half), corner(chunk, half), ring.filled(slot));
  };
  auto prefetch = [&](int chunk) {
    if (!elect()) return;
    if (x_rows) p.x[last].prefetch();
#pragma unroll 1
    for (int i = 0; at_rest && i < p.plan.l2_stages && chunk < chunks.end; ++i, chunk += chunks.step) {
      p.weights.prefetch_to_l2(corner(chunk), eviction);
    }
  };
  auto copy_x = [&](int slot, int chunk) {
    if (!elect()) return;
    const int skipped = sharing == Sharing::x ? half * x_rows : 0;
    for (int i = 0; x_rows && i < kShape.depth(); ++i) {
      const SharedAddress to = ring.stage(slot) + (i * p.plan.tokens + skipped) * kRowBytes;
      const int4 from = {(chunk + i) * kRowBytes, tile.first_token + skipped, 0, 0};
      sharing == Sharing::x ? p.x[last].copy_to_both(to, from, ring.filled(slot))
                            : p.x[last].copy(to, from, ring.filled(slot), Eviction::normal);
    }
  };

  enter_tile();
  RingCursor at = ring.fill(chunks, at_rest, copy_weights, prefetch, copy_x);
  while (walk.next()) {
    enter_tile();
    at = ring.refill(at, chunks, copy_weights, copy_x);
  }
}

/// What ends a phase of a stage's `filled` barrier.
template <class Product>
constexpr int feed_arrivals() {
  return Product::kBlockScaled ? 2 + 2 * Product::kShape.units() : 1;
}

/// By all threads, before the block's first barrier. Scales of x that do not change along K are left to the epilogue.
template <class Product>
WOOTZ_DEVICE void preset_scales(const TiledParams& p) {
  if (!Product::kBlockScaled || p.scales.x || threadIdx.x >= p.plan.tokens) return;
  const int own = p.plan.weights_offset + Product::kShape.weight_bytes() + kRowScaleBytes + 4 * threadIdx.x;
#pragma unroll 1
  for (int slot = 0; slot < p.plan.ring.stages; ++slot) shared<float>(Ring{p.plan.ring}.stage(slot) + own) = 1;
}

/// By one warp. A stage has a scale for each side of each unit of rows, and then one for each token.
template <class Product>
WOOTZ_DEVICE void feed_scales(const TiledParams& p) {
  static constexpr TileShape kShape = Product::kShape;
  const Ring ring{p.plan.ring};
  const int lane = lane_index(), scales_at = p.plan.weights_offset + kShape.weight_bytes();
  TileWalk<Product> walk(p);
  const ChunkRange chunks = walk.chunks();

  const float *row_scales, *token_scales;
  int token_bytes;
  auto enter_tile = [&] {
    const Tile tile = walk.tile();
    const int64_t row = row_of(p.epilogue.spec, tile.first_pair + lane / 2 * (kShape.unit_rows() / 2), lane % 2);
    row_scales = p.scales.of_row(min(row, p.epilogue.spec.n - 1));
    token_scales = p.scales.x.data + tile.first_token;
    token_bytes = p.scales.x ? 4 * round_up(clamp(p.tokens - tile.first_token, 0, p.plan.tokens), 4) : 0;
  };
  auto copy_weights = [&](int slot, int chunk) {
    if (lane < 2 * kShape.units()) {
      copy_float(ring.stage(slot) + scales_at + 4 * lane, row_scales + chunk);
      ring.filled(slot).arrive_after_copies();
    }
  };
  auto copy_x = [&](int slot, int chunk) {
    __syncwarp();
    if (!elect()) return;
    ring.filled(slot).arrive_expecting(token_bytes);
    if (token_bytes == 0) return;
    copy_bulk(ring.stage(slot) + scales_at + kRowScaleBytes, token_scales + chunk * p.scales.x.chunk_stride,
              token_bytes, ring.filled(slot), Eviction::normal);
  };

  enter_tile();
  RingCursor at = ring.fill</*kReclaims=*/true>(
      chunks, /*at_rest=*/true, copy_weights, [](int) {}, copy_x);
  while (walk.next()) {
    enter_tile();
    at = ring.refill</*kReclaims=*/true>(at, chunks, copy_weights, copy_x);
  }
  finish_copies();
}

}  // namespace wootz
