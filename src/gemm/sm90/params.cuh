// What the sm90 GEMM is told, and which tiles a block takes.
#pragma once

#include "core/divisor.h"
#include "device/mma.cuh"
#include "device/pipeline.cuh"
#include "device/tma.cuh"
#include "epilogue/epilogue.h"
#include "epilogue/lamport.h"
#include "gemm/sm90/config.h"

namespace wootz {

struct Sm90GemmParams {
  TmaDescriptor weights, out;
  /// For whole tiles of tokens, and for a last short one. TMA is slow to fill a box with zeros, and what a stage holds
  /// past the last token only reaches results that are dropped.
  TmaDescriptor x[2];
  int x_rows[2];
  Sm90Config config;
  Epilogue epilogue;
  BlockScales scales;
  int tokens, pairs, k_blocks;
  bool has_scales;
  PairsBecome pairs_become;
  Divisor cluster, splits;
  Divisor sharers;  ///< The warps that finish the accumulators of one.
  Divisor band_tiles, band_height, last_band_height;
  LamportBuffer peers;  ///< If there is any, the TMA epilogue's tiles go there and not to `out`.

  Sm90GemmParams(const LinearArgs& args, const Sm90Config& config, const TileShape& shape);

  WOOTZ_DEVICE Pipeline pipeline() const { return {config.pipeline, dynamic_shared_memory()}; }
};

/// Each format's is compiled in a file of its own.
template <class Format>
void launch_sm90_gemm(Context& context, const LinearArgs& args, const Sm90Config& config);

struct Tile {
  int first_token, first_pair;
};

/// A cluster's tiles: every so many, in an order that keeps what all clusters read at one time within L2.
template <class Mainloop>
class TileScheduler {
  static constexpr TileShape kShape = Mainloop::kShape;

 public:
  static constexpr bool kSkips = kShape.skips();

  WOOTZ_DEVICE explicit TileScheduler(const Sm90GemmParams& p)
      : p_(p),
        index_(blockIdx.x / p.cluster),
        rank_(blockIdx.x % p.cluster),
        stages_((k_blocks().end - k_blocks().first) / kShape.depth()) {}

  /// Of K.
  WOOTZ_DEVICE int split() const { return p_.config.splits > 1 ? rank_ : 0; }

  WOOTZ_DEVICE KRange k_blocks() const {
    constexpr int kGrain = kShape.grain(), kDepth = kShape.depth();
    const unsigned grains = ceil_div(p_.k_blocks, kGrain);
    const int first = grains * split() / p_.splits * kGrain, end = grains * (split() + 1) / p_.splits * kGrain;
    return {first, kGrain > kDepth ? min(end, p_.k_blocks) : end, kDepth};
  }

  WOOTZ_DEVICE Tile tile() const {
    const unsigned within = index_ % p_.band_tiles;
    const int first = index_ / p_.band_tiles * p_.config.band;
    const Divisor& height = first + p_.config.band <= p_.config.token_tiles ? p_.band_height : p_.last_band_height;
    int token_tile = first + within % height, row_tile = within / height;
    if (p_.config.multicast == Multicast::weights) token_tile = 2 * token_tile + rank_;
    if (p_.config.multicast == Multicast::x) row_tile = 2 * row_tile + rank_;
    return {token_tile * p_.config.tokens, p_.config.first_pair + row_tile * (kShape.rows() / 2)};
  }

  WOOTZ_DEVICE int tokens() const { return p_.tokens - tile().first_token; }
  WOOTZ_DEVICE int stages() const { return stages_; }
  WOOTZ_DEVICE const StageLayout& layout() const { return p_.config; }
  WOOTZ_DEVICE bool is_first() const { return first_; }

  WOOTZ_DEVICE static bool begin() { return true; }

  WOOTZ_DEVICE bool next() {
    if (!kShape.is_persistent()) return false;
    first_ = false;
    index_ += gridDim.x >> (p_.config.multicast != Multicast::none);
    return index_ < p_.config.token_tiles * p_.config.row_tiles;
  }

 private:
  const Sm90GemmParams& p_;
  unsigned index_;
  const int rank_, stages_;
  bool first_ = true;
};

}  // namespace wootz
