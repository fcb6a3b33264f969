#pragma once

#include "wootz/norm.h"

namespace wootz {

/// What the norm inside `linear` takes, and the warps that share a row there.
inline constexpr int kMostNormalizedColumns = 8192, kNormWarps = 8;

void cuda_rms_norm(Context& context, const RmsNormArgs& args);
void cpu_rms_norm(Context& context, const RmsNormArgs& args);

}  // namespace wootz
