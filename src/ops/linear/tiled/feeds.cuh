// The tiled kernel's feeds: one thread for the operands, and a warp for any block scales.
#pragma once

#include "device/copy.cuh"
#include "ops/linear/tiled/params.cuh"

namespace wootz {

/// Takes the ring through all of a block's tiles. The copies read `tile`.
template <class Product, class Weights, class Waiting, class X>
WOOTZ_DEVICE void feed_tiles(const TiledParams& p, Tile& tile, Weights copy_weights, Waiting before_wait, X copy_x) {
  const Ring ring{p.plan.ring};
  TileWalk<Product> walk(p);
  const ChunkRange chunks = walk.chunks(p.chunks);
  tile = walk.tile();
  auto wait_from = [&](int chunk) { before_wait(ChunkRange{chunk, chunks.end, chunks.step}); };
  RingCursor at = ring.fill(chunks, p.epilogue.spec.format != WeightFormat::plain, copy_weights, wait_from, copy_x);
  while (walk.next()) {
    tile = walk.tile();
    at = ring.refill(at, chunks, copy_weights, copy_x);
  }
}

template <class Product>
WOOTZ_DEVICE void feed_operands(const TiledParams& p) {
  static constexpr TileShape kShape = Product::kShape;
  const Ring ring{p.plan.ring};
  const Sharing sharing = kShape.whole_sm ? p.plan.sharing : Sharing::none;
  const int half = blockIdx.x % 2;
  const Eviction eviction = p.plan.token_tiles > 1 ? Eviction::normal : Eviction::first;
  Tile tile{};

  auto corner = [&](int pair, int chunk) -> int4 {
    if (kShape.packed) return {0, chunk * int{sizeof(nvfp4::Chunk) / kRowBytes}, pair / kStripPairs, 0};
    return p.epilogue.spec.gated ? int4{chunk * kRowBytes, 0, pair, 0} : int4{chunk * kRowBytes, 2 * pair, 0, 0};
  };
  auto copy_weights = [&](int slot, int chunk) {
    const SharedAddress to = ring.stage(slot) + kShape.x_bytes();
    ring.filled(slot).arrive_expecting(p.stage_fill);
    if (sharing != Sharing::weights)
      return p.weights.copy(to, corner(tile.first_pair, chunk), ring.filled(slot), eviction);
    p.weights.copy_to_both(to + half * (kShape.weight_bytes() / 2),
                           corner(tile.first_pair + half * (kShape.rows() / 4), chunk), ring.filled(slot));
  };
  auto prefetch = [&](ChunkRange rest) {
    p.x.prefetch();
    if (p.epilogue.spec.format == WeightFormat::plain) return;
#pragma unroll 1
    for (int i = 0; i < p.plan.l2_stages && rest.first < rest.end; ++i, rest.first += rest.step) {
      p.weights.prefetch_to_l2(corner(tile.first_pair, rest.first), eviction);
    }
  };
  auto copy_x = [&](int slot, int chunk) {
    const int skipped = sharing == Sharing::x ? half * (kShape.tokens() / 2) : 0;
    for (int i = 0; i < kShape.depth(); ++i) {
      const SharedAddress to = ring.stage(slot) + (i * kShape.tokens() + skipped) * kRowBytes;
      const int4 from = {(chunk + i) * kRowBytes, tile.first_token + skipped, 0, 0};
      sharing == Sharing::x ? p.x.copy_to_both(to, from, ring.filled(slot))
                            : p.x.copy(to, from, ring.filled(slot), Eviction::normal);
    }
  };
  feed_tiles<Product>(p, tile, copy_weights, prefetch, copy_x);
}

/// A stage gets a scale for each token, and then one for each side of each strip.
template <class Product>
WOOTZ_DEVICE void feed_block_scales(const TiledParams& p) {
  static constexpr TileShape kShape = Product::kShape;
  const Ring ring{p.plan.ring};
  const int lane = lane_index(), own = kShape.x_bytes() + kShape.weight_bytes() + 4 * lane;
  Tile tile{};

  auto copy_weights = [&](int slot, int chunk) {
    const int64_t row = row_of(p.epilogue.spec, tile.first_pair + lane / 2 * kStripPairs, lane % 2);
    if (lane < 2 * kShape.strips() && row < p.epilogue.spec.n) {
      copy_float(ring.stage(slot) + own + 4 * kShape.tokens(), p.scales.of_row(row) + chunk);
    }
  };
  auto copy_x = [&](int slot, int chunk) {
    const float* from = p.scales.x.at(tile.first_token + lane, chunk);
#pragma unroll
    for (int i = 0; i < kShape.tokens(); i += kWarp, from += kWarp * p.scales.x.token_stride) {
      if (tile.first_token + lane + i < p.tokens) copy_float(ring.stage(slot) + own + 4 * i, from);
    }
    ring.filled(slot).arrive_after_copies();
  };
  feed_tiles<Product>(
      p, tile, copy_weights, [](ChunkRange) {}, copy_x);
  finish_copies();
}

}  // namespace wootz
