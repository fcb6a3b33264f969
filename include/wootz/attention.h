#pragma once

#include "wootz/context.h"

namespace wootz {

struct AttentionArgs {
  size_t size = sizeof(AttentionArgs);
  Tensor out;         ///< [tokens, heads, dim]. A query with no keys, or of no request, gets 0.
  Tensor lse;         ///< Optional out: [heads, tokens] float32, the log-sum-exp in base e. No keys give -inf.
  Tensor q;           ///< [tokens, heads, dim], dim <= 256: float16 or bfloat16; on the CPU, float32 too.
  Tensor k_cache;     ///< [pages, page_size, kv_heads, dim]
  Tensor v_cache;     ///< Likewise.
  Tensor page_table;  ///< [batch, pages per request] int32. A page outside the cache reads as zeros.
  Tensor kv_lens;     ///< [batch] int32, counting the queries, which are a request's last positions.
  Tensor q_starts;    ///< Optional [batch + 1] int32, rising from 0. By default each request has one query.
  Tensor workspace;   ///< uint8 [workspace_size], aligned to 16 bytes. It may hold anything.
  double scale = 0;   ///< Multiplies q . k; usually 1 / sqrt(dim).
  int64_t causal = 1;
  int64_t window = 0;     ///< If set, a query sees no key that is so many positions or more before its own.
  double softcap = 0;     ///< If set, scores become softcap * tanh(score / softcap).
  int64_t max_q_len = 0;  ///< The most queries of one request, if known. It only affects speed.
  int64_t split_len = 0;  ///< If set, keys are split every so many (a multiple of 64), whatever else is in the batch.
};

/// The bytes of workspace that these arguments need, and any that differ only in having fewer tokens or requests.
WOOTZ_API int64_t workspace_size(const Context& context, const AttentionArgs& args);

/// softmax(scale * q k^T) v over a paged cache. Query head h reads KV head h / (heads / kv_heads).
WOOTZ_API void attention(Context& context, const AttentionArgs& args);

}  // namespace wootz
