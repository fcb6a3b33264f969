#pragma once

#include "wootz/context.h"

namespace wootz {

struct GatherCacheArgs {
  Tensor out;         ///< [tokens, heads, dim]: float32, float16 or bfloat16. A token of no request or page gets 0.
  Tensor cache;       ///< [pages, page_size, heads, dim], in the dtype of `out` or float8_e4m3.
  Tensor page_table;  ///< [batch, pages per request] int32.
  Tensor starts;      ///< [batch + 1] int32, rising: each request's tokens in `out`.
  Tensor offsets;     ///< Optional [batch] int32: the position of each request's first token. By default 0.
  Tensor scale;       ///< Optional float32 [1] or [heads]: a value is what is stored times this.
};

/// Copies requests' tokens out of a paged cache, back to back. `rope` is what writes a cache.
WOOTZ_API void gather_cache(Context& context, const GatherCacheArgs& args);

}  // namespace wootz
