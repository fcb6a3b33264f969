// What `run_groups` keeps in its workspace, behind what all grouped kernels do.
#pragma once

#include "ops/moe/blackwell/groups.h"
#include "ops/moe/buffers.h"

namespace wootz::blackwell {

struct GroupBuffers : Buffers {
  float* sums;    ///< [slots][n], for each projection in turn.
  char* scratch;  ///< A product's.

  // For NVFP4.
  Tensor token_codes, token_group_scales;  ///< Of x, unless it comes so.
  uint8_t* tiles;                          ///< The groups' scales of either projection's rows.
  int32_t* scale_rows;                     ///< Of each row, among those.

  GroupBuffers(const MoeArgs& args, int64_t sms);

  /// `rows` are grouped.
  Groups groups(const MoeArgs& args, bool down, const ScaledRows& rows) const;
};

}  // namespace wootz::blackwell
