#pragma once

#include <optional>

#include "core/check.h"
#include "wootz/collective.h"

namespace wootz {

/// The widest row whose norm and quantiser the kernel does itself.
inline constexpr int64_t kMostFusedColumns = 1 << 16;

/// For an op whose `out` may go on to an all-reduce: those arguments, checked, with that as their `x`.
std::optional<AllReduceArgs> checked_reduce(const Check& check, const AllReduceArgs* given, const Tensor& out);

/// Whether that op's kernels may send their results through a `LamportBuffer`, as they finish them, in place of storing
/// them.
bool takes_peer_stores(const AllReduceArgs& args);

/// The all-reduce of checked arguments. If their part has been `sent`, `x` is not read.
void finish_reduce(Context& context, AllReduceArgs args, bool sent);

void check_health(const Peers& peers, bool failed = false);

// Without `x`, the part has been sent. Only those for GPUs take `out`, and only for 16-bit values in aligned rows.
void cuda_all_reduce(Context& context, const AllReduceArgs& args);
void cuda_multicast_all_reduce(Context& context, const AllReduceArgs& args);
void cpu_all_reduce(Context& context, const AllReduceArgs& args);

}  // namespace wootz
