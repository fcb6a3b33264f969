// The tile shapes of the `wgmma` kernel, and the cost model that picks one and deals the tiles to the SMs.
#pragma once

#include <span>

#include "core/ring_layout.h"
#include "ops/linear/nvfp4_layout.h"

namespace wootz {

/// Each of `groups` warpgroups makes `slabs` products of 64 by `width`.
struct TileShape {
  /// NVFP4 must be unpacked in registers, which only the 64-row operand can come from. Otherwise that is the tokens,
  /// so that a thread needs few of their scales.
  bool packed;
  int groups, slabs, width;
  bool whole_sm;  ///< If not, it leaves half for the next kernel to load its weights into.

  constexpr int tokens() const { return packed ? width : 64 * groups * slabs; }
  constexpr int rows() const { return packed ? 64 * groups * slabs : width; }
  constexpr int strips() const { return rows() / kStripRows; }

  /// The chunks in a stage, which holds [depth][tokens] lines of x, the weights, and any scales of x.
  constexpr int depth() const { return packed && slabs == 1 ? 2 : 1; }
  constexpr int x_bytes() const { return depth() * tokens() * kRowBytes; }
  constexpr int weight_bytes() const {
    return depth() * (packed ? strips() * int{sizeof(nvfp4::Chunk)} : rows() * kRowBytes);
  }
  /// Each side of so many rows must have one block scale.
  constexpr int scale_rows() const { return rows() & -rows(); }

  /// A token's float32 sums, padded against bank conflicts.
  constexpr int sums_pitch() const { return 4 * rows() + (packed ? 16 : 32); }
};

inline constexpr TileShape kRowMajorShapes[] = {
    {false, 1, 1, 64, false}, {false, 1, 1, 96, false}, {false, 1, 1, 128, false}, {false, 2, 1, 64, false},
    {false, 2, 1, 128, true}, {false, 3, 1, 128, true}, {false, 2, 1, 192, true},  {false, 2, 2, 128, true}};

inline constexpr TileShape kPackedShapes[] = {
    {true, 2, 1, 32, false}, {true, 2, 1, 48, false}, {true, 2, 1, 64, false}, {true, 3, 1, 64, true},
    {true, 2, 1, 80, true},  {true, 2, 1, 96, true},  {true, 2, 1, 128, true}, {true, 3, 1, 96, true},
    {true, 3, 1, 128, true}, {true, 2, 2, 64, true},  {true, 2, 2, 96, true},  {true, 2, 2, 128, true}};

/// The operand that two blocks load half each of, for both.
enum class Sharing { none, x, weights };

struct TilePlan {
  int shape;        ///< In the format's list.
  int splits;       ///< The blocks of a cluster that split K.
  Sharing sharing;  ///< If there is any, K is not split.
  /// Whether a block takes many tiles, which leave through the copy engine. If not, its one tile takes the ring's
  /// place.
  bool persistent;
  int token_tiles, row_tiles;  ///< Counting two that share an operand as one.
  int64_t blocks;

  RingLayout ring;
  int l2_stages;
  int release_chunks;  ///< The next kernel may start when so many are still to be requested.
  int weights_offset;  ///< In a stage. With few tokens the lines of x end early, and the product reads weights in their
                       ///< place.
  int out_offset, factors_offset;  ///< In shared memory.
  double cycles;                   ///< The cost model's estimate.

  WOOTZ_INLINE int cluster() const { return sharing == Sharing::none ? splits : 2; }
};

/// The ways to divide a shape's tiles: K in 1 to 8 parts, or else persistent, with each `Sharing`.
inline constexpr int kMaxSplits = 8, kModesPerShape = kMaxSplits + 3;

/// Whether the results can be written 16 bytes at a time.
bool vector_output(const LinearArgs& args);

/// `variant` is that of `Settings`: 1 + kModesPerShape * shape + mode.
TilePlan plan_tiles(const LinearArgs& args, const DeviceInfo& device, int64_t variant = 0);

}  // namespace wootz
