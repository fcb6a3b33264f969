// What the grouped `wgmma` kernel is told, and what its planner tells the other warps.
#pragma once

#include "core/divisor.h"
#include "device/ring.cuh"
#include "ops/linear/scales.h"
#include "ops/linear/stack.h"
#include "ops/linear/tiled/maps.cuh"
#include "ops/linear/tiled/shapes.h"
#include "ops/moe/scales.h"

namespace wootz {

/// Three warpgroups take turns at the tensor cores, and those that have no tokens stay out.
inline constexpr TileShape kGroupedShape{Slabs::tokens, 3, 1, 128, 128, Tenure::lasting};
/// The width follows each tile's count of tokens.
inline constexpr TileShape kGroupedPackedShape{Slabs::packed, 2, 2, 16, 160, Tenure::lasting};

/// The rows of x that the copy engine brings at a time.
constexpr int box_rows(const TileShape& shape) { return shape.swapped() ? 2 * kWidthStep : kSlabRows; }

/// A warp, or where slabs are weights a warpgroup, stages its results as rows of so many pairs.
inline constexpr int kTeamPairs = 64;

/// The extra piece spreads the rows over the banks.
constexpr int staging_pitch(int pair_bytes) { return kTeamPairs * pair_bytes + kPieceBytes; }

/// One tile's work. A count of 0 ends them.
template <int kRows, int kTokens>
struct alignas(16) TileNote {
  int matrix, first, count, first_pair;
  float row_scales[kRows], token_scales[kTokens];  ///< Those that do not change along K.
  int sources[kTokens];                            ///< The last is repeated up to a multiple of 4.
};

template <class Product>
using NoteOf = TileNote<Product::kShape.rows(), Product::kShape.most_tokens()>;

struct GroupedParams {
  TensorMap weights, x_boxes;
  StackScales scales;
  TokenTiles list;
  Divisor row_tiles;
  int chunks;
  bool gated;

  const int32_t* sources;  ///< If x is gathered.
  View<const char> x;
  int x_bytes;
  TokenScales x_scales;

  Gate gate;
  View<char> out;
  int out_bytes;
  DType dtype;

  StageForm form;  ///< For the largest tile.
  RingLayout ring, notes;
  int notes_offset, staging_offset, staging_pitch;
  int shared_memory;

  GroupedParams(const StackedProduct& product, const TileShape& shape, int tile_tokens, int note_bytes,
                const int32_t* sources, const DeviceInfo& device);

  WOOTZ_DEVICE Ring note_ring() const { return {notes, dynamic_shared_memory() + notes_offset}; }
};

/// Takes a whole warp through a block's tiles.
template <class Product>
class NoteReader {
 public:
  WOOTZ_DEVICE explicit NoteReader(const GroupedParams& p) : notes_(p.note_ring()) {}

  /// Waits for the next note, and gives its count.
  WOOTZ_DEVICE int open() const {
    notes_.filled(at_.slot).wait(at_.parity);
    return uniform(note().count);
  }

  WOOTZ_DEVICE const NoteOf<Product>& note() const { return shared<NoteOf<Product>>(notes_.stage(at_.slot)); }

  WOOTZ_DEVICE void close() { notes_.hand_back(at_.slot), notes_.advance(at_); }

 private:
  const Ring notes_;
  RingCursor at_;
};

}  // namespace wootz
