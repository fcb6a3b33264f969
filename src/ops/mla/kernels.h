#pragma once

#include "ops/attention/kernels.h"

namespace wootz {

/// The widths of a cached row's two parts, and the most that kernels take.
inline constexpr int kLatentDim = 512, kRopeDim = 64;

/// Whether `wgmma` gains on `mma.sync`, even if its 64 rows are not all used.
inline bool has_many_rows(const Attention& a, const Pass& pass) { return pass.rows > (a.fp8() ? 32 : 16); }

void sm90a_mla(Context& context, const Attention& a);
void cuda_mla(Context& context, const Attention& a);
void cuda_invariant_mla(Context& context, const Attention& a);

/// A pass of `cuda_mla`.
void cuda_mla_pass(Context& context, const Attention& a, const Pass& pass);

}  // namespace wootz
