// The tiled kernel's feed: one thread, which takes the ring through all of a block's tiles.
#pragma once

#include "ops/linear/tiled/params.cuh"

namespace wootz {

template <class Product>
WOOTZ_DEVICE void feed_operands(const TiledParams& p) {
  static constexpr TileShape kShape = Product::kShape;
  const Ring ring{p.plan.ring};
  const Sharing sharing = kShape.whole_sm ? p.plan.sharing : Sharing::none;
  const int half = blockIdx.x % 2;
  const Eviction eviction = p.plan.token_tiles > 1 ? Eviction::normal : Eviction::first;
  const bool at_rest = p.epilogue.spec.format != WeightFormat::plain;
  TileWalk<Product> walk(p);
  const ChunkRange chunks = walk.chunks(p.chunks);
  if (chunks.releases_at_once(p.plan.release_chunks)) pdl::release();
  Tile tile = walk.tile();

  auto scale_bytes = [&] {
    return Product::kBlockScaled && p.scales.x ? 4 * round_up(clamp(p.tokens - tile.first_token, 0, kShape.tokens()), 4)
                                               : 0;
  };
  auto corner = [&](int pair, int chunk) -> int4 {
    if (kShape.packed) return {0, chunk * int{sizeof(nvfp4::Chunk) / kRowBytes}, pair / kStripPairs, 0};
    return p.epilogue.spec.gated ? int4{chunk * kRowBytes, 0, pair, 0} : int4{chunk * kRowBytes, 2 * pair, 0, 0};
  };
  auto copy_weights = [&](int slot, int chunk) {
    const SharedAddress to = ring.stage(slot) + p.plan.weights_offset;
    if (chunks.releases_at(chunk, p.plan.release_chunks)) pdl::release();
    ring.filled(slot).arrive_expecting(p.stage_fill + scale_bytes());
    if (sharing != Sharing::weights)
      return p.weights.copy(to, corner(tile.first_pair, chunk), ring.filled(slot), eviction);
    p.weights.copy_to_both(to + half * (kShape.weight_bytes() / 2),
                           corner(tile.first_pair + half * (kShape.rows() / 4), chunk), ring.filled(slot));
  };
  auto prefetch = [&](int chunk) {
    p.x.prefetch();
#pragma unroll 1
    for (int i = 0; at_rest && i < p.plan.l2_stages && chunk < chunks.end; ++i, chunk += chunks.step) {
      p.weights.prefetch_to_l2(corner(tile.first_pair, chunk), eviction);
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
    if (const int bytes = scale_bytes()) {
      copy_bulk(ring.stage(slot) + p.plan.weights_offset + kShape.weight_bytes(),
                p.scales.x.data + tile.first_token + chunk * p.scales.x.chunk_stride, bytes, ring.filled(slot),
                Eviction::normal);
    }
  };

  RingCursor at = ring.fill(chunks, at_rest, copy_weights, prefetch, copy_x);
  while (walk.next()) {
    tile = walk.tile();
    at = ring.refill(at, chunks, copy_weights, copy_x);
  }
}

}  // namespace wootz
