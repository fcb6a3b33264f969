#pragma once

#include "wootz/context.h"

namespace wootz {

enum class Activation : int64_t { none, silu };

struct ActivationArgs {
  size_t size = sizeof(ActivationArgs);
  Tensor out;  ///< [tokens, width]
  Tensor x;    ///< [tokens, 2 * width]: the gate, then the values. float32, float16 or bfloat16.
};

/// out = silu(gate) * values, rounded after each of the two steps as torch does.
WOOTZ_API void silu_and_mul(Context& context, const ActivationArgs& args);

}  // namespace wootz
