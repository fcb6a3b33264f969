// The shapes that the `wgmma` kernel is compiled for.
#pragma once

#include <algorithm>
#include <span>

#include "ops/linear/nvfp4_layout.h"

namespace wootz {

/// One instruction multiplies a slab of so many rows by an operand whose width is a multiple of kWidthStep.
inline constexpr int kSlabRows = 64, kWidthStep = 16;

/// What a stage keeps for the block scales of weights.
inline constexpr int kRowScaleBytes = 32;

/// What the slabs are made of.
enum class Slabs {
  weights,  ///< The width is then the tokens', and follows their count closely.
  packed,   ///< NVFP4 weights, which are unpacked in registers. Only slabs can come from there.
  tokens,   ///< A thread then needs few of their block scales.
};

/// What a block has of its SM.
enum class Tenure {
  half,     ///< It leaves the other half for the next kernel to load its weights into.
  whole,    ///< For one tile.
  lasting,  ///< For as many tiles as there are, if they are staged.
};

/// Each of `groups` warpgroups multiplies `slabs` slabs. There is a main loop for each width in the range.
struct TileShape {
  Slabs of;
  int groups, slabs, least_width, width;
  Tenure tenure;

  constexpr bool whole_sm() const { return tenure != Tenure::half; }
  constexpr bool lasts() const { return tenure == Tenure::lasting; }
  constexpr bool swapped() const { return of != Slabs::tokens; }
  constexpr bool packed() const { return of == Slabs::packed; }
  constexpr int height() const { return kSlabRows * groups * slabs; }
  constexpr int least_tokens() const { return swapped() ? least_width : height(); }
  constexpr int most_tokens() const { return swapped() ? width : height(); }
  constexpr int rows() const { return swapped() ? height() : width; }

  constexpr int warps() const { return 4 * groups; }  ///< That multiply.
  constexpr int threads() const { return 32 * warps(); }

  /// What a consumer thread may use.
  constexpr int registers() const { return whole_sm() ? (groups == 2 ? 232 : 160) : (groups == 1 ? 168 : 96); }

  /// Whether it is only for many tokens: no split of K, and staged 16-bit results. Storing float32 sums as vectors
  /// would bind them to the register banks of the FP8 partial sums that are added to them.
  constexpr bool bare() const { return lasts() && least_width == width; }

  /// Whether a warpgroup whose slab has no tokens leaves the tensor cores to the others, which keep them busy.
  constexpr bool skips() const { return !swapped() && groups > 2; }

  /// The chunks in a stage, which holds [depth][tokens] lines of x, the weights, and any block scales.
  constexpr int depth() const { return packed() && slabs == 1 ? 2 : 1; }
  constexpr int weight_bytes() const {
    return depth() * (packed() ? rows() / kStripRows * int{sizeof(nvfp4::Chunk)} : rows() * kRowBytes);
  }

  constexpr int grain() const { return grain_of(packed()); }

  /// Each side of a unit of rows has one block scale.
  constexpr int unit_rows() const { return std::min(rows() & -rows(), 128); }
  constexpr int units() const { return rows() / unit_rows(); }
};

/// What a main loop is told at run time.
struct StageForm {
  int tokens = 0;          ///< Of the tile.
  int weights_offset = 0;  ///< In a stage.
  int first_scale = 0;     ///< Of the tile's tokens, among a stage's scales of x.
  float one = 1;           ///< As a value that the compiler cannot know.
};

inline constexpr TileShape k16BitShapes[] = {{Slabs::weights, 1, 1, 16, 128, Tenure::half},
                                             {Slabs::weights, 2, 1, 16, 64, Tenure::half},
                                             {Slabs::weights, 2, 1, 64, 208, Tenure::lasting},
                                             {Slabs::weights, 3, 1, 64, 128, Tenure::lasting}};

inline constexpr TileShape kFp8Shapes[] = {
    {Slabs::weights, 1, 1, 16, 128, Tenure::half},    {Slabs::weights, 2, 1, 16, 64, Tenure::half},
    {Slabs::weights, 2, 1, 64, 192, Tenure::lasting}, {Slabs::weights, 3, 1, 64, 128, Tenure::lasting},
    {Slabs::weights, 2, 2, 64, 128, Tenure::lasting}, {Slabs::tokens, 1, 1, 64, 64, Tenure::half},
    {Slabs::tokens, 2, 1, 64, 64, Tenure::half},      {Slabs::tokens, 2, 1, 128, 128, Tenure::lasting},
    {Slabs::tokens, 3, 1, 128, 128, Tenure::lasting}, {Slabs::tokens, 2, 1, 192, 192, Tenure::lasting},
    {Slabs::tokens, 2, 2, 128, 128, Tenure::lasting}};

/// ptxas keeps each main loop's unpacked weights alive all round a loop over tiles, so that has room for only one.
inline constexpr TileShape kPackedShapes[] = {
    {Slabs::packed, 2, 1, 16, 64, Tenure::half},    {Slabs::packed, 2, 1, 64, 208, Tenure::whole},
    {Slabs::packed, 3, 1, 48, 128, Tenure::whole},  {Slabs::packed, 2, 2, 48, 128, Tenure::whole},
    {Slabs::packed, 2, 2, 96, 96, Tenure::lasting}, {Slabs::packed, 2, 2, 128, 128, Tenure::lasting}};

inline std::span<const TileShape> shapes_for(const WeightSpec& spec) {
  if (spec.format == WeightFormat::nvfp4) return kPackedShapes;
  if (is_fp8(spec)) return kFp8Shapes;
  return k16BitShapes;
}

/// Whether each side of every so many rows lies within one block of scales.
inline bool has_one_scale(const WeightSpec& spec, int rows) {
  return spec.block_rows >= rows && !(spec.gated && spec.n % rows);
}

}  // namespace wootz
