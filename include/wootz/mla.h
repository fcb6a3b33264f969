#pragma once

#include "wootz/context.h"

namespace wootz {

/// The fields with no comment are as in `AttentionArgs`.
struct MlaAttentionArgs {
  Tensor out;  ///< [tokens, heads, latent], latent <= 512.
  Tensor lse;
  Tensor q;       ///< [tokens, heads, latent], with the keys' projection folded in.
  Tensor q_rope;  ///< [tokens, heads, rope], latent + rope <= 576.
  Tensor cache;   ///< [pages, page_size, latent + rope], in the dtype of `q` or float8_e4m3.
  Tensor page_table;
  Tensor kv_lens;
  Tensor q_starts;
  Tensor workspace;
  double scale = 0;
  int64_t causal = 1;
  int64_t window = 0;
  double softcap = 0;
  int64_t max_q_len = 0;
  int64_t split_len = 0;
  Tensor cache_scale;  ///< Optional float32 [1]: a value is what is stored times this.
  Tensor sinks;
  Tensor plan;
};

WOOTZ_API int64_t workspace_size(const Context& context, const MlaAttentionArgs& args);

/// Attention of all heads over one cache, whose rows are the keys and begin with the values.
WOOTZ_API void mla_attention(Context& context, const MlaAttentionArgs& args);

struct MlaRopeArgs {
  Tensor positions;  ///< As in `RopeArgs`.
  Tensor q_rope;     ///< [tokens, heads, rope]: float32, float16 or bfloat16.
  Tensor latent;     ///< [tokens, latent]
  Tensor k_rope;     ///< [tokens, rope]
  Tensor cos_sin;
  int64_t interleaved = 1;
  Tensor cache;  ///< [pages, page_size, latent + rope], in the dtype of `latent` or float8_e4m3.
  Tensor slots;
  Tensor weight;  ///< Optional [latent], for an RMS norm. Only the cache gets the result.
  double eps = 1e-6;
  Tensor cache_scale;  ///< Optional float32 [1], which divides what is stored.
};

/// Rotates `q_rope` and `k_rope` in place, and writes `latent` and `k_rope` to the cache.
WOOTZ_API void mla_rope(Context& context, const MlaRopeArgs& args);

}  // namespace wootz
