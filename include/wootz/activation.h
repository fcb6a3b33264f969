#pragma once

#include "wootz/quantize.h"

namespace wootz {

/// The gated ones take [gate, values] and round after the function and after the product, as torch does.
enum class Activation : int64_t {
  none,
  silu,          ///< Gated.
  gelu,          ///< Gated.
  gelu_tanh,     ///< Gated.
  fatrelu,       ///< Gated: 0 up to `limit`, and then the gate itself.
  mul_and_silu,  ///< silu, with the values first and the gate second.
  /// Gates and values alternate. g = min(gate, limit), and (clamp(value, +-limit) + 1) * g * sigmoid(alpha * g).
  swigluoai,
  gelu_new,    ///< Not gated: the tanh form.
  gelu_fast,   ///< The same function.
  gelu_quick,  ///< Not gated: x * sigmoid(1.702 x).
};

struct ActivationArgs {
  Tensor out;  ///< [tokens, width], or as `quantizer` says.
  Tensor x;    ///< [tokens, width], or twice as wide with a gate: float32, float16 or bfloat16.
  Activation activation = Activation::silu;
  double alpha = 1.702;
  double limit = 0;
  Quantizer quantizer;
};

WOOTZ_API void activate(Context& context, const ActivationArgs& args);

}  // namespace wootz
