// What the GEMMs share on the host: batched and grouped problems, hints for PDL, and the batch-invariant split-K.
#pragma once

#include <algorithm>

#include "core/view.h"
#include "epilogue/activation.h"
#include "formats/format.h"
#include "wootz/context.h"
#include "wootz/linear.h"

namespace wootz {

/// The tokens of one `mma`.
inline constexpr int kTileTokens = 8;
/// Up to here the GEMM is bound by memory, and a token's sums do not depend on how many tokens there are.
inline constexpr int kFewTokens = 16;
/// Up to here a block still needs only half an SM.
inline constexpr int kSomeTokens = 32;
/// Beyond it, a block takes so many at a time.
inline constexpr int kManyTokens = 64;

/// Some neighbouring rows of x that go with one weight.
struct alignas(16) TokenTile {
  int matrix, first, count;
  int16_t place, band;  ///< It is one of `band` tiles in a row that should pass over their weight together.
};

/// A list that an earlier kernel writes.
struct TokenTiles {
  const TokenTile* tiles = nullptr;
  const int* count = nullptr;
  int64_t most = 0;
};

struct BatchedGemm {
  /// The weight, its scales and the bias have a first dimension more. Without `tiles`, x and the results have a second.
  LinearArgs args;
  Gate gate;
  TokenTiles tiles;  ///< Without any, each weight takes all tokens.

  /// The GEMM of one weight, with all rows.
  LinearArgs at(int64_t matrix) const {
    LinearArgs one = args;
    for (Tensor* own : {&one.weight, &one.weight_scales, &one.bias}) *own = select(*own, 0, matrix);
    for (Tensor* rows : {&one.x, &one.out, &one.residual}) *rows = rows->dims == 3 ? select(*rows, 1, matrix) : *rows;
    return one;
  }
};

/// An expert's rows are dealt evenly, in whole units, to as few tiles as hold them.
struct TileRule {
  int unit, tokens;
};

/// `args.out` may be FP8, with a scale in `out_scales` for each 128 values, which are rounded to `dtype` first.
struct GroupedGemm : BatchedGemm {
  int tile_tokens;
  int32_t* claimed;
  const int32_t* sources;  ///< Each row's token, if x is as it came.
  Tensor out_scales;
  DType dtype;
};

// What a GEMM's options say about the kernels around it, which decides its use of PDL.

struct Neighbours {
  /// Or another small kernel. The wait for x is then long, and its loads must not queue behind weights.
  bool follows_norm = false;
  /// Whether this kernel is to do that norm. One that has been done leaves `normalized` as x.
  bool normalizes = false;
  /// A norm is likely to follow, and the next kernel has that much longer to fill its pipeline.
  bool adds = false;

  static Neighbours of(const LinearArgs& args) {
    // Without a norm or a residual of their own, only weights that are slow to dequantise gain from knowing.
    const bool hinted = args.in_layer && !args.residual && info_of(args.spec).small_tiles();
    return {.follows_norm = args.normalized || hinted,
            .normalizes = args.normalized && args.normalized.data != args.x.data,
            .adds = bool(args.residual)};
  }

  /// Within a layer, keeping a launch's own blocks on separate SMs gains more than the overlap that it costs.
  bool in_layer() const { return follows_norm || adds; }

  bool operator==(const Neighbours&) const = default;
};

/// Within a layer, the next kernel may start when a block has so many bytes of row-major weights left to request.
inline constexpr int kLayerReleaseBytes = 160 * 1024;

// The batch-invariant order of summation that the small-M and the sm90 GEMM share on Hopper.
//
// `mma.sync` and `wgmma` give the same bits for the same 16 columns of 16-bit values. So both kernels split K alike,
// sum each split from its beginning to its end, and add those up in their order.

/// The sm90 GEMM splits K at multiples of so many K blocks, in all its shapes alike.
constexpr int grain_of(bool small_tiles) { return small_tiles ? 2 : 1; }

/// The other weights always take the sm90 GEMM, which is as fast for them.
inline bool is_small_m_when_invariant(const WeightSpec& spec) {
  return info_of(spec).small_tiles() || (!info_of(spec).promotes() && spec.n < 5000);
}

/// Many tokens pay for each split, unless the weight has so few rows that it hardly counts.
inline int most_fixed_splits(const WeightSpec& spec) { return spec.n <= 512 ? 8 : 4; }

/// Few tokens need enough to give most schedulers a warp, or for large tiles half of them.
inline int fixed_splits(const WeightSpec& spec, const DeviceInfo& device) {
  if (!(device.features & feature::clusters)) return 1;
  const bool small = info_of(spec).small_tiles();
  const int64_t warps = device.sms * (small ? 35 : 19) / 10;
  const int64_t most = std::min({int64_t{most_fixed_splits(spec)}, device.sms, k_blocks_of(spec) / 4});
  // Warps that share a pipeline must have splits of one length.
  auto even = [&](int splits) { return !small || k_blocks_of(spec) % (splits * grain_of(small)) == 0; };
  int splits = 1;
  while (2 * splits <= most && even(2 * splits) && splits * warp_tiles_of(spec) < warps) splits *= 2;
  return splits;
}

}  // namespace wootz
