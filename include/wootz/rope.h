#pragma once

#include "wootz/context.h"

namespace wootz {

struct RopeArgs {
  size_t size = sizeof(RopeArgs);
  Tensor positions;         ///< [tokens], int32 or int64. Clamped to the rows of `cos_sin`.
  Tensor q;                 ///< [tokens, heads, dim]: float32, float16 or bfloat16.
  Tensor k;                 ///< Optional [tokens, kv_heads, dim].
  Tensor cos_sin;           ///< [positions, rotary_dim]: cosines, then sines. float32, or the dtype of `q`.
  int64_t interleaved = 0;  ///< Whether pairs are neighbours, rather than rotary_dim / 2 apart.

  // The cache write: all four or none.
  Tensor v;        ///< [tokens, kv_heads, dim]
  Tensor k_cache;  ///< [pages, page_size, kv_heads, dim]
  Tensor v_cache;  ///< Likewise.
  Tensor slots;    ///< [tokens], int32 or int64: page * page_size + offset. One outside the cache is skipped.

  // An RMS norm of each head, before the rotation and with no rounding between them.
  Tensor q_weight;  ///< Optional [dim].
  Tensor k_weight;  ///< Optional [dim].
  double eps = 1e-6;
};

/// Rotates the first rotary_dim values of each head of `q` and `k` in place, and copies `k` and `v` into the cache.
WOOTZ_API void rope(Context& context, const RopeArgs& args);

}  // namespace wootz
