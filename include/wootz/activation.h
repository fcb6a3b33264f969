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
  sigmoid,     ///< Only for `gate`.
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

struct GateArgs {
  Tensor out;    ///< [tokens, width], or as `quantizer` says.
  Tensor x;      ///< [tokens, width]: float32, float16 or bfloat16.
  Tensor gates;  ///< [tokens, runs, width / runs], in the dtype of `x`. Runs may lie apart, as heads often do.
  Activation activation = Activation::sigmoid;  ///< Or silu, gelu or gelu_tanh.
  Tensor
      weight;  ///< Optional [dim], a divisor of the width. Each so many values of `x` first go through that RMS norm.
  double eps = 1e-6;
  Quantizer quantizer;
};

/// out = x * activation(gates), rounded once.
WOOTZ_API void gate(Context& context, const GateArgs& args);

}  // namespace wootz
