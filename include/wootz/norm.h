#pragma once

#include "wootz/quantize.h"

namespace wootz {

struct RmsNormArgs {
  Tensor out;       ///< [tokens, width], which may be `x`; or as `quantizer` says.
  Tensor x;         ///< [tokens, width]: float32, float16 or bfloat16.
  Tensor weight;    ///< Optional [width].
  Tensor residual;  ///< Optional [tokens, width]. `x` is added to it in place, and the rounded sum is normalised.
  double eps = 1e-6;
  Quantizer quantizer;
  /// Round as the usual formula in torch does: before the weight too, and not the sum that is normalised. It is slower.
  int64_t round_before_weight = 0;
  double offset = 0;  ///< Added to every weight, in float32. Some models store theirs less 1.

  // For models that normalise a branch before they add it.
  Tensor x_weight;        ///< Optional [width]. With `residual`: `x` first has a norm of its own, and is rounded.
  Tensor residual_scale;  ///< Optional [1]. With `x_weight`: it multiplies the sum, which is rounded again.
};

/// out = x / sqrt(mean(x^2) + eps) * (weight + offset), rounded once.
WOOTZ_API void rms_norm(Context& context, const RmsNormArgs& args);

}  // namespace wootz
