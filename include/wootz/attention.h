#pragma once

#include "wootz/context.h"

namespace wootz {

struct AttentionArgs {
  Tensor out;      ///< [tokens, heads, value_dim]. A query with no keys, or of no request, gets 0.
  Tensor lse;      ///< Optional out: [heads, tokens] float32, the log-sum-exp in base e. No keys give -inf.
  Tensor q;        ///< [tokens, heads, dim], dim <= 512: float16 or bfloat16; on the CPU, float32 too.
  Tensor k_cache;  ///< [pages, page_size, kv_heads, dim], in the dtype of `q` or float8_e4m3.
  Tensor v_cache;  ///< [pages, page_size, kv_heads, value_dim], value_dim <= 512, in the dtype of `k_cache`.
  /// [batch, pages per request] int32. If absent, request i has page i, or with `kv_starts` a part of the only page.
  /// If a page in use is outside the cache, a GPU reads zeros and the CPU throws.
  Tensor page_table;
  Tensor kv_lens;    ///< [batch] int32, counting the queries, which are a request's last positions.
  Tensor q_starts;   ///< Optional [batch + 1] int32, rising. By default each request has one query.
  Tensor workspace;  ///< uint8 [workspace_size], aligned to 16 bytes. It may hold anything.
  double scale = 0;  ///< Multiplies q . k; usually 1 / sqrt(dim).
  int64_t causal = 1;
  int64_t window = 0;     ///< If set, a query sees no key that is so many positions or more before its own.
  double softcap = 0;     ///< If set, scores become softcap * tanh(score / softcap).
  int64_t max_q_len = 0;  ///< The most queries of one request, if known. It only affects speed.
  int64_t split_len = 0;  ///< If set, keys are summed in runs of so many (a multiple of 64), which is batch-invariant.
  Tensor k_scale;         ///< Optional float32 [1] or [kv_heads]: a key is what is stored times this.
  Tensor v_scale;         ///< Likewise.
  Tensor sinks;           ///< Optional [heads], float32 or the dtype of `q`: one more score, whose value is 0.
  Tensor kv_starts;       ///< Optional [batch] int32, in place of `page_table`: where each request's keys begin.
  Tensor plan;            ///< Optional, from `attention_plan`. It only affects speed, even if made for other lengths.
  Tensor out_scale;       ///< Optional float32 [1, 1]. `out` is then float8_e4m3: the rounded result divided by this.
};

/// The bytes of workspace that these arguments need, and any that differ only in having fewer tokens or requests.
WOOTZ_API int64_t workspace_size(const Context& context, const AttentionArgs& args);

/// softmax(scale * q k^T) v over a paged cache. Query head h reads KV head h / (heads / kv_heads).
WOOTZ_API void attention(Context& context, const AttentionArgs& args);

struct AttentionPlanArgs {
  Tensor plan;  ///< Out: [batch + 1] int64.
  Tensor kv_lens;
  Tensor q_starts;
  int64_t window = 0;
};

/// Measures a batch once for all the layers of a step, so that `attention` and `mla_attention` need not.
WOOTZ_API void attention_plan(Context& context, const AttentionPlanArgs& args);

struct MergeStatesArgs {
  Tensor out;    ///< [tokens, heads, dim]: float32, float16 or bfloat16. It may be `a` or `b`.
  Tensor lse;    ///< Optional out: [heads, tokens] float32. It may be `a_lse` or `b_lse`.
  Tensor a;      ///< Attention over some keys.
  Tensor a_lse;  ///< Where this is infinite, of either sign, `a` has no effect.
  Tensor b;      ///< Attention of the same queries over other keys.
  Tensor b_lse;
};

/// Attention over both sets of keys.
WOOTZ_API void merge_attn_states(Context& context, const MergeStatesArgs& args);

}  // namespace wootz
