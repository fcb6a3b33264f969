// A grouped GEMM on Blackwell's tensor cores, with CUTLASS. It leaves bare float32 sums. None has run on hardware.
#pragma once

#include "core/pipeline_layout.h"
#include "gemm/blackwell/gemm.h"

namespace wootz::blackwell {

/// Codes, and the scales that a main loop applies.
struct Operand {
  const char* codes;
  const float* scales;  ///< FP8's for each K block, or NVFP4's tiles in words, or null.
  int64_t pitch;        ///< In bytes.
  int scales_pitch;
};

/// One expert's GEMM.
struct Group {
  Operand x, weight;
  float* sums;
  int tokens;
};

/// Among the NVFP4 scales of grouped rows, each expert's begin a tile of their own, at this row.
WOOTZ_INLINE int64_t first_scale_row(const TokenTile& tile, int group) {
  return (tile.first / 128 + int64_t{group}) * 128;
}

/// All those of one projection.
struct Groups {
  TokenTiles list;
  Group first;
  int64_t codes_step, scales_step;  ///< From one expert's weight to the next.
  int n, k;
  bool tiled;

  /// Past the list's end, a group has no tokens.
  WOOTZ_INLINE Group operator[](int index) const {
    Group group = first;
    if (index >= *list.count) return group;
    const TokenTile tile = list.tiles[index];
    group.x.codes += tile.first * group.x.pitch;
    group.x.scales += (tiled ? first_scale_row(tile, index) : tile.first) * group.x.scales_pitch;
    group.weight.codes += tile.matrix * codes_step;
    group.weight.scales += tile.matrix * scales_step;
    group.sums += int64_t{tile.first} * n;
    group.tokens = tile.count;
    return group;
  }
};

/// What a `GroupedGemm` may use, from an address that is aligned to 128 bytes.
inline int64_t scratch_size(int64_t groups, int64_t k, int64_t sms) {
  return 256 * groups + k / 32 + (sms + 1) * 32 * kKiB;
}

/// The build instantiates one for each row of a table. One for block scales takes an operand without any too.
template <Family kFamily, class Format, Form kForm>
struct GroupedGemm {
  static void launch(Context& context, const Groups& groups, char* scratch);
  /// With the list and the scratch on the host. Its `workspace` is the scratch that is used.
  static Inspection inspect(const Groups& groups, char* scratch, int sms, int group, Coordinates at);
};

}  // namespace wootz::blackwell
