#pragma once

#include "ops/attention/kernels.h"

namespace wootz {

/// The widths of a cached row's two parts, and the most that kernels take.
inline constexpr int kLatentDim = 512, kRopeDim = 64;

/// With up to so many heads times queries, `mma.sync` keeps up with memory.
inline constexpr int kFewMlaRows = 32;

void sm90a_mla(Context& context, const Attention& a);
void cuda_mla(Context& context, const Attention& a);

/// A pass of `cuda_mla`.
void cuda_mla_pass(Context& context, const Attention& a, const Pass& pass);

}  // namespace wootz
