#pragma once

#include <variant>

#include "wootz/attention.h"
#include "wootz/delta.h"
#include "wootz/moe.h"
#include "wootz/norm.h"
#include "wootz/rope.h"
#include "wootz/route.h"

namespace wootz {

using StepOp = std::variant<LinearArgs, RopeArgs, AttentionArgs, RouteArgs, MoeArgs, RmsNormArgs, QuantizeArgs,
                            GateArgs, DeltaRuleArgs>;

struct StepArgs {
  /// In their order. None has a workspace of its own, an all-reduce, or a weight for each head.
  const StepOp* ops = nullptr;
  int64_t op_count = 0;
  Tensor workspace;  ///< [workspace_size] uint8, aligned to 16 bytes. It may hold anything.
};

/// Whether `step` can run any layers in one launch, on this device and with these settings.
WOOTZ_API bool fuses_steps(const Context& context);

/// The bytes that `step` needs for these ops.
WOOTZ_API int64_t workspace_size(const Context& context, const StepArgs& args);

/// Runs the ops of a decoder's layers, in one launch where that is faster. All are checked before the first runs.
///
/// A sublayer begins with the op that normalises the hidden states, and ends with the op that adds to them in place.
/// That may be the next one's `rms_norm`, with `x_weight`. What the ops between write is scratch, and may be left as it
/// was. A token's slot in the cache is that of its request's last key, or none.
WOOTZ_API void step(Context& context, const StepArgs& args);

}  // namespace wootz
