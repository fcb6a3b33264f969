#pragma once

#include "wootz/context.h"

namespace wootz {

/// To write a cache and no more, leave out `q`, `positions` and `cos_sin`.
struct RopeArgs {
  Tensor positions;         ///< [tokens], int32 or int64: rows of `cos_sin`. A GPU clamps others, and the CPU throws.
  Tensor q;                 ///< [tokens, heads, dim]: float32, float16 or bfloat16.
  Tensor k;                 ///< Optional [tokens, kv_heads, dim].
  Tensor cos_sin;           ///< [positions, rotary_dim]: cosines, then sines. float32, or the dtype of `q`.
  int64_t interleaved = 0;  ///< Whether pairs are neighbours, rather than rotary_dim / 2 apart.

  // The cache write: all four or none.
  Tensor v;        ///< [tokens, kv_heads, value_dim]
  Tensor k_cache;  ///< [pages, page_size, kv_heads, dim], in the dtype of `k` or float8_e4m3, which saturates.
  Tensor v_cache;  ///< [pages, page_size, kv_heads, value_dim], in the dtype of `k_cache`.
  Tensor slots;    ///< [tokens], int32 or int64: page * page_size + offset. One outside the cache is skipped.

  // An RMS norm of each head, before the rotation and with no rounding between them.
  Tensor q_weight;  ///< Optional [dim].
  Tensor k_weight;  ///< Optional [dim].
  double eps = 1e-6;
  Tensor v_weight;  ///< Optional [value_dim], as MLA's latent needs. Only the cache gets the result.

  Tensor k_scale;  ///< Optional float32 [1] or [kv_heads]. The cache gets the rounded `k` divided by this.
  Tensor v_scale;  ///< Likewise.

  double offset = 0;  ///< Added to the norms' weights, as in `rms_norm`.
};

/// Rotates the first rotary_dim values of each head of `q` and `k` in place, and copies `k` and `v` into the cache.
WOOTZ_API void rope(Context& context, const RopeArgs& args);

}  // namespace wootz
