#pragma once

#include "wootz/context.h"

namespace wootz {

struct RmsNormArgs {
  size_t size = sizeof(RmsNormArgs);
  Tensor out;       ///< [tokens, width]. May be `x`.
  Tensor x;         ///< [tokens, width]: float32, float16 or bfloat16.
  Tensor weight;    ///< Optional [width].
  Tensor residual;  ///< Optional [tokens, width]. `x` is added to it in place, and the rounded sum is normalised.
  double eps = 1e-6;
};

/// out = x / sqrt(mean(x^2) + eps) * weight, rounded once.
WOOTZ_API void rms_norm(Context& context, const RmsNormArgs& args);

}  // namespace wootz
