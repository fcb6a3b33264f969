#pragma once

#include "wootz/context.h"

namespace wootz {

inline constexpr int64_t kMaxLoraRank = 256;

/// The adapters of one layer of a fused projection. With a rank of 0 it has none.
struct LoraSlice {
  Tensor a;  ///< [adapters, rank, k].
  Tensor b;  ///< [adapters, width, rank], with any scaling in it.
};

struct LoraArgs {
  Tensor y;  ///< In and out: [tokens, the slices' widths together].
  Tensor x;  ///< [tokens, k]: float16 or bfloat16; on the CPU, float32 too. All but `ids` have its dtype.
  const LoraSlice* slices = nullptr;
  int64_t slice_count = 0;
  Tensor ids;        ///< [tokens] int32 or int64. A token whose id names no adapter, as -1, is left alone.
  Tensor workspace;  ///< [workspace_size] uint8, aligned to 16 bytes.
};

/// The bytes that `lora` needs for these arguments, and for the same with fewer tokens.
WOOTZ_API int64_t workspace_size(const Context& context, const LoraArgs& args);

/// y += b (a x), with each token's own adapter. `a x` and the result are rounded once each.
WOOTZ_API void lora(Context& context, const LoraArgs& args);

}  // namespace wootz
