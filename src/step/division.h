// How a GEMM's results are divided among the blocks.
#pragma once

#include "step/phases.h"

namespace wootz::persistent {

/// Of each of at most `count` shares of so many slots, or else K blocks. A box of a row-major weight is a whole stage.
inline int share_size(const GemmPhase& gemm, bool of_slots, int units, int count) {
  return std::min(round_up(ceil_div(units, count), gemm.row_major && !of_slots ? gemm.stage_tiles : 1), units);
}

/// Settles its parts, its results and its leftovers. Gives the most `units` that a block then has.
inline int divide(GemmPhase& gemm, int parts, int blocks) {
  gemm.part_size = share_size(gemm, gemm.slots, gemm.units(), parts);
  gemm.results = parts * gemm.warp_tiles.value(), gemm.leftovers = {};
  const int rounds = gemm.results / blocks, left = gemm.results % blocks;
  const int if_whole = ceil_div(gemm.results, blocks) * gemm.part_size;
  if (rounds == 0 || left == 0) return if_whole;

  // They are all alike. If there are two parts of unequal size, and few enough are left to split, they are the
  // second's.
  const int units = gemm.slots && !gemm.adds_slots ? gemm.k_blocks : gemm.units() - (parts - 1) * gemm.part_size;
  const int size = share_size(gemm, gemm.adds_slots, units, std::min(blocks / left, kMostSegments));
  const int segments = ceil_div(units, size);
  if (segments == 1 || size > INT16_MAX) return if_whole;
  gemm.results -= left;
  gemm.leftovers = {nullptr, Divisor(segments), static_cast<int16_t>(left * segments), static_cast<int16_t>(size)};
  return rounds * gemm.part_size + size;
}

/// For one whose readers can add up terms. Two must clearly shorten the longest share.
inline int best_parts(GemmPhase gemm, int blocks) {
  if (share_size(gemm, gemm.slots, gemm.units(), 2) == gemm.units()) return 1;
  const int in_two = divide(gemm, 2, blocks);
  return 5 * in_two < 4 * divide(gemm, 1, blocks) ? 2 : 1;
}

}  // namespace wootz::persistent
