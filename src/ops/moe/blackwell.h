// The experts for many tokens on Blackwell's tensor cores, with CUTLASS. None of its kernels has run on hardware.
//
// The passes are those of grouped/passes.h, with one tile of rows for each expert, which is a group to CUTLASS. Its
// GEMMs leave bare float32 sums, which a job then scales and activates.
#pragma once

#include "core/pipeline_layout.h"
#include "gemm/blackwell/gemm.h"
#include "gemm/problem.h"
#include "ops/moe/grouped.h"
#include "wootz/moe.h"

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

/// Each is compiled in a file of its own. One for block scales takes an operand without any too.
template <Family kFamily, WeightFormat kFormat, Form kForm>
struct GroupedGemm {
  static void launch(Context& context, const Groups& groups, char* scratch);
  /// With the list and the scratch on the host. Its `workspace` is the scratch that is used.
  static Inspection inspect(const Groups& groups, char* scratch, int sms, int group, Coordinates at);
};

using GroupLauncher = void (*)(Context&, const Groups&, char* scratch);

bool suits(Family family, WeightFormat format, Form form, const MoeArgs& args);

/// `suits`, in words.
const char* takes_of_experts(Family family, WeightFormat format, Form form);

/// The bytes that `run_groups` needs on this device, or 0 if no row would take the arguments.
int64_t groups_size(const MoeArgs& args, const DeviceInfo& device);

void run_groups(Context& context, const MoeArgs& args, GroupLauncher multiply);

template <Family kFamily, WeightFormat kFormat, Form kForm>
Kernel<MoeArgs> row_of_experts(const char* name) {
  void (*launch)(Context&, const MoeArgs&) = nullptr;
  if constexpr (is_built(kFamily)) {
    launch = [](Context& context, const MoeArgs& args) {
      run_groups(context, args, GroupedGemm<kFamily, kFormat, kForm>::launch);
    };
  }
  return {name,
          needs_of(kFamily),
          launch,
          [](const MoeArgs& args) { return suits(kFamily, kFormat, kForm, args); },
          takes_of_experts(kFamily, kFormat, kForm),
          kVaries | kUnproven};
}

// What `run_groups` keeps in its workspace, behind what all grouped kernels do.

struct GroupBuffers : Buffers {
  float* sums;    ///< [slots][n], for each projection in turn.
  char* scratch;  ///< A GEMM's.

  // For NVFP4.
  Tensor token_codes, token_group_scales;  ///< Of x, unless it comes so.
  uint8_t* tiles;                          ///< The groups' scales of either projection's rows.
  int32_t* scale_rows;                     ///< Of each row, among those.

  GroupBuffers(const MoeArgs& args, int64_t sms);

  /// `rows` are grouped.
  Groups groups(const MoeArgs& args, bool down, const ScaledRows& rows) const;
};

}  // namespace wootz::blackwell
