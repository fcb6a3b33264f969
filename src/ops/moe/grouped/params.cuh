// What the grouped `wgmma` kernel is told, and what its planner tells the other warps.
#pragma once

#include "core/divisor.h"
#include "device/ring.cuh"
#include "ops/linear/scales.h"
#include "ops/linear/tiled/maps.cuh"
#include "ops/linear/tiled/shapes.h"
#include "ops/moe/grouped/passes.h"
#include "ops/moe/scales.h"

namespace wootz {

/// Wide, so that few rows of x are gathered, and a warp has whole groups of activations to quantise.
inline constexpr TileShape kGroupedShape{Slabs::tokens, 2, 1, 256, 256, Tenure::lasting};
/// For FP8's second product, if that is short. While one warpgroup stores, the others keep the tensor cores busy.
inline constexpr TileShape kGroupedTallShape{Slabs::tokens, 3, 1, 128, 128, Tenure::lasting};
/// The width follows each tile's count of tokens.
inline constexpr TileShape kGroupedPackedShape{Slabs::packed, 2, 2, 16, 160, Tenure::lasting};
/// With few tokens the bound is unpacking, which needs more warps to hide its latency.
inline constexpr TileShape kGroupedNarrowShape{Slabs::packed, 4, 1, 16, 64, Tenure::lasting};

/// That one gathers its rows and activates its sums, for which there are no registers beside three warpgroups.
constexpr bool serves_first_product(const TileShape& shape) { return shape.groups != 3; }

/// With both operands in whole lines and only two warpgroups, a block alone asks for all that L2 gives an SM.
constexpr bool may_pair(const TileShape& shape) { return !shape.swapped() && shape.groups == 2; }

/// The rows of x that the copy engine brings at a time.
constexpr int box_rows(const TileShape& shape) { return shape.swapped() ? 2 * kWidthStep : kSlabRows; }

/// A warp, or where slabs are weights a warpgroup, stages its results as rows of so many pairs.
constexpr int team_pairs(const TileShape& shape) { return shape.rows() / 2 / (shape.swapped() ? shape.groups : 1); }

/// Those that the copy engine stores at a time, where there are so many.
inline constexpr int kStoredRows = 8;

/// The extra piece spreads the rows over the banks.
constexpr int staging_pitch(const TileShape& shape, int pair_bytes) {
  return team_pairs(shape) * pair_bytes + kPieceBytes;
}

/// Who else reads a tile's weights.
enum class Readers : int8_t {
  none,
  band,     ///< Other blocks, at about the same time.
  partner,  ///< Among those, the other block of a pair. Each loads half for both.
};

/// One tile's work. A count of 0 ends them.
struct alignas(16) TileHeading {
  int matrix, first, first_pair;
  int16_t count;
  Readers readers;
};

template <int kRows, int kTokens>
struct TileNote : TileHeading {
  float row_scales[kRows], token_scales[kTokens];  ///< Those that do not change along K.
  int sources[kTokens];                            ///< Their rows of x.
};

template <class Product>
using NoteOf = TileNote<Product::kShape.rows(), Product::kShape.most_tokens()>;

struct GroupedParams {
  TensorMap weights, x_boxes, out_boxes;
  StackScales scales;
  TokenTiles list;
  int32_t* claimed;  ///< Null if blocks take tiles in a fixed order.
  int claim_chunk;   ///< The next tile is claimed as this one's is requested.
  bool paired;       ///< Whether blocks take neighbouring tiles two by two, in clusters.
  Divisor row_tiles;
  int chunks;
  bool gated;

  const int32_t* sources;  ///< If x is gathered.
  const char* x;
  int x_pitch, x_bytes;
  TokenScales x_scales;

  Gate gate;
  View<char> out;
  int out_bytes;
  int pair_bytes;  ///< Of the results: two values, one that is activated, or its FP8 code.
  DType dtype;     ///< What they are rounded to, before any quantising.
  ScaleMatrix<float> out_scales;
  bool power_of_two;

  StageForm form;  ///< For the largest tile.
  RingLayout ring, notes;
  int notes_offset, staging_offset;
  int shared_memory;

  GroupedParams(const GroupedProduct& product, const TileShape& shape, int note_bytes, const DeviceInfo& device);

  WOOTZ_DEVICE Ring note_ring() const { return {notes, dynamic_shared_memory() + notes_offset}; }

  /// Where the second block of a pair is told what the first has claimed.
  WOOTZ_DEVICE SharedAddress claim_address() const { return note_ring().stage(notes.stages); }
};

/// Whether a block is one of a pair, and which. Shapes that never pair have no code for it.
template <class Product>
struct Pairing {
  bool paired;
  int rank;

  WOOTZ_DEVICE explicit Pairing(const GroupedParams& p)
      : paired(may_pair(Product::kShape) && p.paired), rank(paired ? blockIdx.x % 2 : 0) {}
};

/// Takes a whole warp through a block's tiles.
template <class Product>
class NoteReader {
 public:
  WOOTZ_DEVICE explicit NoteReader(const GroupedParams& p) : notes_(p.note_ring()) {}

  /// Waits for the next note, and gives its count.
  WOOTZ_DEVICE int open() const {
    notes_.filled(at_.slot).wait(at_.parity);
    return uniform<int>(note().count);
  }

  WOOTZ_DEVICE const NoteOf<Product>& note() const { return shared<NoteOf<Product>>(notes_.stage(at_.slot)); }

  WOOTZ_DEVICE void close() { notes_.hand_back(at_.slot), notes_.advance(at_); }

 private:
  const Ring notes_;
  RingCursor at_;
};

}  // namespace wootz
