#pragma once

#include "core/table.h"
#include "epilogue/activation.h"
#include "wootz/moe.h"

namespace wootz {

/// Kernels keep a table of them in shared memory.
inline constexpr int64_t kMaxExperts = 4096;

const Table<MoeArgs>& moe_kernels();

void cuda_direct_moe(Context& context, const MoeArgs& args);
void cuda_invariant_direct_moe(Context& context, const MoeArgs& args);
void sm90a_grouped_moe(Context& context, const MoeArgs& args);
void cuda_grouped_moe(Context& context, const MoeArgs& args);
void cpu_moe(Context& context, const MoeArgs& args);

inline Gate gate_of(const MoeArgs& args) {
  return {args.activation, static_cast<float>(args.alpha), static_cast<float>(args.limit)};
}

}  // namespace wootz
