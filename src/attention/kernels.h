#pragma once

#include "attention/schedule.h"

namespace wootz {

using PassLauncher = void(Context&, const Attention&, const Pass&);
PassLauncher sm90a_attention, sm90a_invariant_attention, cuda_attention, cuda_invariant_attention;
PassLauncher sm90a_mla, cuda_mla, cuda_invariant_mla;

template <PassLauncher kLaunch>
void each_pass(Context& context, const Attention& a) {
  for (const Pass& pass : passes_of(a)) kLaunch(context, a, pass);
}

void cuda_scalar_attention(Context& context, const Attention& a);
void cpu_attention(Context& context, const Attention& a);

/// Calls `body.operator()<kDim, kValueDim>()` with the narrowest widths that kernels are compiled for.
template <class Body>
void with_padded_dims(const Attention& a, Body&& body) {
  if (a.dim() <= 64 && a.value_dim() <= 64) return body.template operator()<64, 64>();
  if (a.dim() <= 128 && a.value_dim() <= 128) return body.template operator()<128, 128>();
  if (a.dim() <= 192 && a.value_dim() <= 128) return body.template operator()<192, 128>();
  if (a.dim() <= 256 && a.value_dim() <= 256) return body.template operator()<256, 256>();
  body.template operator()<512, 512>();
}

void cuda_attention_plan(Context& context, const AttentionPlanArgs& args);
void cpu_attention_plan(Context& context, const AttentionPlanArgs& args);

/// The widths of a cached row's two parts, and the most that kernels take.
inline constexpr int kLatentDim = 512, kRopeDim = 64;

/// Whether `wgmma` gains on `mma.sync`, even if its 64 rows are not all used.
inline bool has_many_rows(const Attention& a, const Pass& pass) { return pass.rows > (a.fp8() ? 32 : 16); }

}  // namespace wootz
