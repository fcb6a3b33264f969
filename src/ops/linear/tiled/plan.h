// How the `wgmma` kernel cuts a product into tiles and deals them to the SMs.
#pragma once

#include "core/ring_layout.h"
#include "ops/linear/tiled/shapes.h"

namespace wootz {

/// The operand that two blocks load half each of, for both.
enum class Sharing { none, x, weights };

struct TilePlan : StageForm {
  int shape;   ///< In the format's list.
  int splits;  ///< The blocks of a cluster that split K.

  Sharing sharing;  ///< If there is any, K is not split.
  bool staged;      ///< Whether tiles leave through the copy engine.

  int token_tiles, row_tiles;  ///< Counting two that share an operand as one.
  int band;                    ///< The token tiles that pass over the weight together.
  int64_t blocks;

  RingLayout ring;
  int shared_memory;
  int l2_stages;
  int release_chunks;  ///< The next kernel may start when so many are still to be requested.
  int out_offset, factors_offset, residuals_offset;  ///< In shared memory.

  /// Whether the results take the ring's place.
  WOOTZ_INLINE bool in_ring() const { return out_offset == 0; }
  /// Where sums are gathered, the warps that finish those of one.
  int sharers(const TileShape& tile) const { return tile.warps() / ceil_div(tile.warps(), splits); }
  WOOTZ_INLINE int cluster() const { return sharing == Sharing::none ? splits : 2; }
};

/// The ways to divide the work: K in 1 to 8 parts, or else with an operand shared.
inline constexpr int kMaxSplits = 8, kModes = kMaxSplits + 2;

/// `variant` is that of `Settings`: 1 + kModes * tile + mode, counting tiles through each width of each shape. Without
/// one, any that the device's record has is tried first.
///
/// No tile changes the order of summation, but the parts of K do. For `batch_invariant` they follow from the weight
/// alone.
TilePlan plan_tiles(const LinearArgs& args, const DeviceInfo& device, int64_t variant = 0);

/// The best by the cost model, in its order.
std::vector<int64_t> promising_variants(const LinearArgs& args, const DeviceInfo& device);

}  // namespace wootz
