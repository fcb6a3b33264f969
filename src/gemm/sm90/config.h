// The tile shapes that the sm90 GEMM is compiled for, and how it deals a problem's tiles to the SMs.
#pragma once

#include <algorithm>
#include <optional>
#include <span>

#include "core/pipeline_layout.h"
#include "gemm/problem.h"

namespace wootz {

/// One instruction multiplies an M tile of so many rows by an operand whose width is a multiple of kWidthStep.
inline constexpr int kWgmmaM = 64, kWidthStep = 16;

/// What a stage keeps for the block scales of weights.
inline constexpr int kRowScaleBytes = 32;

/// What the M tiles are made of.
enum class AOperand {
  weights,      ///< The width is then the tokens', and follows their count closely.
  dequantized,  ///< Weights that are dequantised in registers. Only M tiles can come from there.
  tokens,       ///< A thread then needs few of their block scales.
};

/// What a block has of its SM.
enum class Residency {
  half,        ///< It leaves the other half for the next kernel to load its weights into.
  whole,       ///< For one tile.
  persistent,  ///< For as many tiles as there are, if TMA stores them.
};

/// Each of `groups` warpgroups multiplies `m_tiles` M tiles. There is a main loop for each width in the range.
struct TileShape {
  AOperand a;
  int groups, m_tiles, least_width, width;
  Residency residency;
  int slices = 1;      ///< Of K. So many warpgroups have the same M tiles, and take every so many stages.
  int tile_bytes = 0;  ///< The format's, as is the next.
  bool small_tiles = false;

  constexpr TileShape with(const FormatInfo& format) const {
    return {a, groups, m_tiles, least_width, width, residency, slices, format.tile_bytes, format.small_tiles()};
  }

  constexpr bool whole_sm() const { return residency != Residency::half; }
  constexpr bool is_persistent() const { return residency == Residency::persistent; }
  constexpr bool swapped() const { return a != AOperand::tokens; }
  constexpr bool dequantizes() const { return a == AOperand::dequantized; }
  constexpr int height() const { return kWgmmaM * groups / slices * m_tiles; }
  constexpr int least_tokens() const { return swapped() ? least_width : height(); }
  constexpr int most_tokens() const { return swapped() ? width : height(); }
  constexpr int rows() const { return swapped() ? height() : width; }

  constexpr int warps() const { return 4 * groups; }  ///< That multiply.
  constexpr int threads() const { return 32 * warps(); }
  constexpr int slice_warps() const { return warps() / slices; }

  /// What a consumer thread may use.
  constexpr int registers() const {
    if (!whole_sm()) return groups == 1 ? 168 : 96;
    return groups == 2 ? 232 : (groups == 3 ? 160 : 112);
  }

  /// Whether two blocks of `linear` may share an operand.
  constexpr bool may_multicast() const { return whole_sm() && groups < 4 && slices == 1; }

  /// Whether it is only for many tokens: no split-K, and 16-bit results that TMA stores. Storing accumulators as
  /// vectors would bind them to the register banks of the FP8 partial sums that are added to them.
  constexpr bool bare() const { return is_persistent() && least_width == width; }

  /// Whether a warpgroup whose M tile has no tokens leaves the tensor cores to the others, which keep them busy.
  constexpr bool skips() const { return !swapped() && groups > 2; }

  /// The K blocks in a stage, which holds [depth][tokens] lines of x, the weights, and any block scales.
  constexpr int depth() const { return small_tiles && m_tiles == 1 ? 2 : 1; }
  constexpr int weight_bytes() const { return depth() * rows() / kWarpTileRows * tile_bytes; }

  constexpr int grain() const { return grain_of(small_tiles); }

  /// Each side of a unit of rows has one block scale.
  constexpr int unit_rows() const { return std::min(rows() & -rows(), 128); }
  constexpr int units() const { return rows() / unit_rows(); }
};

/// What a main loop is told at run time.
struct StageLayout {
  int tokens = 0;          ///< Of the tile.
  int weights_offset = 0;  ///< In a stage.
  int first_scale = 0;     ///< Of the tile's tokens, among a stage's scales of x.
  float one = 1;           ///< As a value that the compiler cannot know.
};

inline constexpr TileShape kDenseShapes[] = {{AOperand::weights, 1, 1, 16, 128, Residency::half},
                                             {AOperand::weights, 2, 1, 16, 64, Residency::half},
                                             {AOperand::weights, 2, 1, 64, 208, Residency::persistent},
                                             {AOperand::weights, 3, 1, 64, 128, Residency::persistent}};

inline constexpr TileShape kFp8Shapes[] = {{AOperand::weights, 1, 1, 16, 128, Residency::half},
                                           {AOperand::weights, 2, 1, 16, 64, Residency::half},
                                           {AOperand::weights, 2, 1, 64, 192, Residency::persistent},
                                           {AOperand::weights, 3, 1, 64, 128, Residency::persistent},
                                           {AOperand::weights, 2, 2, 64, 128, Residency::persistent},
                                           {AOperand::tokens, 1, 1, 64, 64, Residency::half},
                                           {AOperand::tokens, 2, 1, 64, 64, Residency::half},
                                           {AOperand::tokens, 2, 1, 128, 128, Residency::persistent},
                                           {AOperand::tokens, 3, 1, 128, 128, Residency::persistent},
                                           {AOperand::tokens, 2, 1, 192, 192, Residency::persistent},
                                           {AOperand::tokens, 2, 2, 128, 128, Residency::persistent}};

/// ptxas keeps each main loop's dequantised weights alive all round a loop over tiles, so that has room for only one.
/// Clusters of over 2 leave SMs empty, so a weight of few rows takes tiles of 64, whose warpgroups slice K.
inline constexpr TileShape kDequantizeShapes[] = {{AOperand::dequantized, 2, 1, 16, 64, Residency::half},
                                                  {AOperand::dequantized, 2, 1, 32, 48, Residency::half, 2},
                                                  {AOperand::dequantized, 2, 1, 48, 96, Residency::whole, 2},
                                                  {AOperand::dequantized, 2, 1, 64, 208, Residency::whole},
                                                  {AOperand::dequantized, 3, 1, 32, 128, Residency::whole},
                                                  {AOperand::dequantized, 4, 1, 64, 96, Residency::whole},
                                                  {AOperand::dequantized, 2, 2, 96, 96, Residency::persistent},
                                                  {AOperand::dequantized, 2, 2, 128, 128, Residency::persistent}};

/// Large tiles are bound by memory, as 16-bit ones are, until the tensor cores are the bound.
inline constexpr TileShape kLargeDequantizeShapes[] = {{AOperand::dequantized, 1, 1, 16, 128, Residency::half},
                                                       {AOperand::dequantized, 2, 1, 16, 64, Residency::half},
                                                       {AOperand::dequantized, 2, 1, 64, 208, Residency::whole},
                                                       {AOperand::dequantized, 3, 1, 64, 128, Residency::whole},
                                                       {AOperand::dequantized, 2, 1, 192, 192, Residency::persistent},
                                                       {AOperand::dequantized, 2, 1, 256, 256, Residency::persistent},
                                                       {AOperand::dequantized, 3, 1, 160, 160, Residency::persistent},
                                                       {AOperand::dequantized, 2, 2, 128, 128, Residency::persistent}};

constexpr std::span<const TileShape> shapes_of(const FormatInfo& format) {
  if (format.small_tiles()) return kDequantizeShapes;
  if (format.mainloop == MainloopKind::dequantize) return kLargeDequantizeShapes;
  if (format.mainloop == MainloopKind::fp8) return kFp8Shapes;
  return kDenseShapes;
}

constexpr TileShape shape_of(const FormatInfo& format, int index) { return shapes_of(format)[index].with(format); }

/// Whether each side of every so many rows lies within one block of scales.
inline bool has_one_scale(const WeightSpec& spec, int rows) {
  return spec.block_rows >= rows && !(spec.gated && spec.n % rows);
}

/// Whether the epilogue has any scale or bias to apply.
inline bool has_scales(const LinearArgs& args) {
  return info_of(args.spec).row_scales || (args.x_scales && args.x_scales.shape[1] == 1) || args.bias;
}

/// The operand that two blocks load half each of, for both.
enum class Multicast { none, x, weights };

struct Sm90Config : StageLayout {
  int shape;   ///< In the format's list.
  int splits;  ///< The blocks of a cluster that split K.

  Multicast multicast;  ///< If there is any, K is not split.
  bool tma_store;       ///< Whether tiles leave through TMA.

  int first_pair;              ///< Of the weight.
  int token_tiles, row_tiles;  ///< Counting two that share an operand as one.
  int band;                    ///< The token tiles that pass over the weight together.
  int64_t blocks;

  PipelineLayout pipeline;
  int shared_memory;
  int l2_stages;
  int release_k_blocks;  ///< The next kernel may start when so many are still to be requested.
  int out_offset, scales_offset, residuals_offset;  ///< In shared memory.

  /// Whether the results take the pipeline's place.
  WOOTZ_INLINE bool in_pipeline() const { return out_offset == 0; }
  /// In the split-K epilogue, the warps that finish the accumulators of one.
  int sharers(const TileShape& tile) const { return tile.warps() / ceil_div(tile.slice_warps(), splits); }
  WOOTZ_INLINE int cluster() const { return multicast == Multicast::none ? splits : 2; }
};

/// A few rows beyond whole waves of tiles would cost a wave more. They get a launch of their own, which splits K.
struct Sm90Plan {
  Sm90Config main;
  std::optional<Sm90Config> tail;
};

/// The ways to divide the work: 1 to 8 splits of K, or else an operand's multicast.
inline constexpr int kMaxSplits = 8, kModes = kMaxSplits + 2;

/// `variant` is that of `Settings`: 1 + kModes * tile + mode, counting tiles through each width of each shape. Without
/// one, any that the device's record has is tried first.
///
/// Only the splits and slices of K change the order of summation. For `batch_invariant` the splits follow from the
/// weight alone, and there is one slice.
Sm90Plan plan_sm90_gemm(const LinearArgs& args, const DeviceInfo& device, int64_t variant = 0);

/// The best by the cost model, in its order.
std::vector<int64_t> promising_variants(const LinearArgs& args, const DeviceInfo& device);

}  // namespace wootz
