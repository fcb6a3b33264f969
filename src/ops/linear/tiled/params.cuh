// What the tiled kernel is told, and which tiles a block takes.
#pragma once

#include "device/bulk_copy.cuh"
#include "device/ring.cuh"
#include "ops/linear/epilogue.h"
#include "ops/linear/tiled/plan.h"

namespace wootz {

struct TiledParams {
  TensorMap x, weights, out;
  TilePlan plan;
  Epilogue epilogue;
  BlockScales scales;
  int tokens, chunks;
  int stage_fill;         ///< The bytes of operands that the copy engine brings to a stage.
  int splits_reciprocal;  ///< Times 2^16, rounded up.
  bool vectors;           ///< `vector_output`.

  TiledParams(const LinearArgs& args, const TilePlan& plan, const TileShape& shape);
};

struct Tile {
  int first_token, first_pair;
};

/// A cluster's tiles: every so many, in an order that keeps what all clusters read at one time within L2.
template <class Product>
class TileWalk {
  static constexpr TileShape kShape = Product::kShape;

 public:
  WOOTZ_DEVICE explicit TileWalk(const TiledParams& p)
      : plan_(p.plan), index_(blockIdx.x / p.plan.cluster()), rank_(blockIdx.x - index_ * p.plan.cluster()) {}

  WOOTZ_DEVICE int rank() const { return rank_; }

  WOOTZ_DEVICE ChunkRange chunks(int all) const {
    const int stages = ceil_div(all, kShape.depth()), part = plan_.splits > 1 ? rank_ : 0;
    return {stages * part / plan_.splits * kShape.depth(), stages * (part + 1) / plan_.splits * kShape.depth(),
            kShape.depth()};
  }

  WOOTZ_DEVICE Tile tile() const {
    constexpr int kBandTokens = 2048;
    const bool two_token_tiles = plan_.sharing == Sharing::weights;
    const unsigned band = kBandTokens / kShape.tokens() >> two_token_tiles;
    const unsigned first = plan_.token_tiles > band ? index_ / (band * plan_.row_tiles) * band : 0;
    const unsigned height = min(band, plan_.token_tiles - first);
    const unsigned within = index_ - first * plan_.row_tiles;
    int token_tile = first + within % height, row_tile = within / height;
    if (two_token_tiles) token_tile = 2 * token_tile + rank();
    if (plan_.sharing == Sharing::x) row_tile = 2 * row_tile + rank();
    return {token_tile * kShape.tokens(), row_tile * (kShape.rows() / 2)};
  }

  /// False after the last.
  WOOTZ_DEVICE bool next() {
    if (!kShape.whole_sm || !plan_.persistent) return false;
    index_ += gridDim.x >> (plan_.sharing != Sharing::none);
    return index_ < plan_.token_tiles * plan_.row_tiles;
  }

 private:
  const TilePlan& plan_;
  int index_;
  const int rank_;
};

}  // namespace wootz
