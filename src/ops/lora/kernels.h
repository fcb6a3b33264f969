// The kernels of `lora`, and what lies between the GPU's two.
#pragma once

#include <span>

#include "core/view.h"
#include "wootz/lora.h"

namespace wootz {

void cuda_lora(Context& context, const LoraArgs& args);

inline std::span<const LoraSlice> slices_of(const LoraArgs& args) {
  return {args.slices, static_cast<size_t>(args.slice_count)};
}

inline int64_t rank_of(const LoraSlice& slice) { return slice.a.shape[1]; }
inline int64_t width_of(const LoraSlice& slice) { return slice.b.shape[1]; }

/// `a x` is summed in splits of so many columns, which are added in their order. So it is batch-invariant.
inline constexpr int kLoraSplitColumns = 1024;

/// Up to so many tokens, each split has a block of its own. With more, a block adds up its splits itself.
inline constexpr int64_t kLoraSplitTokens = 256;

inline int64_t lora_splits(const LoraArgs& args) { return ceil_div(args.x.shape[1], kLoraSplitColumns); }

}  // namespace wootz
