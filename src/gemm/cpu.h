// How the CPU's GEMM is divided among threads.
#pragma once

#include "core/isa.h"
#include "wootz/linear.h"

namespace wootz {

/// So many rows of x stay in the cache while the weights pass.
inline constexpr int64_t kCpuBlockTokens = 192;

/// Does some items. An item is a warp tile for a block of tokens, and a block's items are neighbours.
template <Isa>
void simd_gemm(const LinearArgs& args, int64_t begin, int64_t end);

}  // namespace wootz
