// But for `cuda_recurrent`, kernels write o itself and leave the gated norm to `gate`.
#pragma once

#include "ops/delta/problem.h"

namespace wootz::delta {

void cpu_recurrent(Context& context, const DeltaRuleArgs& args);

/// Takes all the requests, or `only_short` ones, which are those that are not chunked.
void cuda_recurrent(Context& context, const DeltaRuleArgs& args, bool only_short);

/// Whether that can do the gated norm, and any quantising.
bool fuses_norm(const DeltaRuleArgs& args);

// These take the requests that are chunked.

/// Writes q, k and v as the recurrence takes them to `mixed` [tokens, channels].
void cuda_convolve(Context& context, const DeltaRuleArgs& args, const Tensor& mixed);

/// They know nothing of the convolution.
void cuda_chunked(Context& context, const DeltaRuleArgs& args);
void sm90a_chunked(Context& context, const DeltaRuleArgs& args);

}  // namespace wootz::delta

namespace wootz {

void check_op(const Context& context, const DeltaRuleArgs& args);

}  // namespace wootz
