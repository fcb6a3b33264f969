// How the CPU's attention is divided among threads.
#pragma once

#include <span>

#include "attention/problem.h"
#include "core/isa.h"

namespace wootz {

/// Some of a request's rows for one KV head. Rows count through the heads of its group, and then through the queries.
struct QueryRows {
  int request, kv_head;
  int64_t first, count;
};

inline constexpr int64_t kMostQueryRows = 192;

template <Isa>
void simd_attention(const Attention& a, std::span<const QueryRows> items);

}  // namespace wootz
