// The activation functions, for their own kernels and for the epilogues that fuse them.
#pragma once

#include <numbers>

#include "core/check.h"
#include "core/numbers.h"
#include "wootz/activation.h"

namespace wootz {

// Each is written as torch writes it, so that the bits agree.

WOOTZ_INLINE float silu(float x) { return x / (1.0f + expf(-x)); }

WOOTZ_INLINE float gelu(float x) { return x * 0.5f * (1.0f + erff(x * static_cast<float>(M_SQRT1_2))); }

WOOTZ_INLINE float gelu_tanh(float x) {
  constexpr auto kSlope = static_cast<float>(M_SQRT2 * M_2_SQRTPI * 0.5);
  return 0.5f * x * (1.0f + tanhf(kSlope * (x + 0.044715f * (x * x * x))));
}

/// Where an activation finds the two inputs of a result.
enum class Inputs { one, halves, neighbours };

constexpr Inputs inputs_of(Activation activation) {
  if (activation == Activation::swigluoai) return Inputs::neighbours;
  return activation == Activation::none || activation >= Activation::gelu_new ? Inputs::one : Inputs::halves;
}

/// Calls `body(function)`, where `function(first, second)` gives a result that is still to be rounded to T.
template <class T, class Body>
WOOTZ_INLINE void with_activation(Activation activation, float alpha, float limit, Body body) {
  auto gated = [&](auto function) {
    body([=](float gate, float value) { return rounded<T>(function(gate)) * value; });
  };
  switch (activation) {
    case Activation::none: return body([](float x, float) { return x; });
    case Activation::silu: return gated([](float x) { return silu(x); });
    case Activation::gelu: return gated([](float x) { return gelu(x); });
    case Activation::gelu_tanh: return gated([](float x) { return gelu_tanh(x); });
    case Activation::fatrelu: return gated([threshold = rounded<T>(limit)](float x) { return x <= threshold ? 0 : x; });
    case Activation::mul_and_silu: return body([](float value, float gate) { return rounded<T>(silu(gate)) * value; });
    case Activation::swigluoai:
      return body([=](float gate, float value) {
        gate = gate > limit ? limit : gate;
        return (clamp(value, -limit, limit) + 1) * (gate / (1 + expf(-alpha * gate)));
      });
    case Activation::gelu_new:
    case Activation::gelu_fast: return body([](float x, float) { return gelu_tanh(x); });
    case Activation::gelu_quick: return body([](float x, float) { return x / (1 + expf(-1.702f * x)); });
    case Activation::sigmoid: return;
  }
}

constexpr bool is_fusable(Activation activation) {
  return activation >= Activation::silu && activation <= Activation::gelu_tanh;
}

/// x / (1 + 2^y), to a few units in the last place. Beside 1 nothing subnormal counts, so the GPU need not look for it.
WOOTZ_INLINE float over_one_plus_exp2(float x, float y) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
  return x * y;
#else
  return x / (1 + exp2f(y));
#endif
}

inline constexpr float kSigmoidSlope = -std::numbers::log2e_v<float>;

WOOTZ_INLINE float times_sigmoid(float x, float y) { return over_one_plus_exp2(x, y * kSigmoidSlope); }

/// silu and gelu_tanh are both x / (1 + 2^exponent(x)), because (1 + tanh(y)) / 2 is sigmoid(2y).
struct SigmoidGate {
  static constexpr float kTanhSlope = kSigmoidSlope * 1.595769122f;
  float slope, cubic;

  WOOTZ_INLINE explicit SigmoidGate(Activation activation)
      : slope(activation == Activation::silu ? kSigmoidSlope : kTanhSlope),
        cubic(activation == Activation::silu ? 0 : kTanhSlope * 0.044715f) {}

  template <class Real>
  WOOTZ_INLINE Real exponent(Real x) const {
    return x * (slope + cubic * x * x);
  }
};

/// Likewise for an epilogue, which rounds only once and has no bits to match.
template <class Body>
WOOTZ_INLINE void with_fused_gate(Activation activation, Body body) {
  if (activation == Activation::gelu) return body([](float gate, float value) { return gelu(gate) * value; });
  const SigmoidGate sigmoid(activation);
  body([=](float gate, float value) { return over_one_plus_exp2(gate, sigmoid.exponent(gate)) * value; });
}

/// Any gated activation in an epilogue, of a pair's first and second side.
struct Gate {
  Activation activation = Activation::none;
  float alpha = 0, limit = 0;

  /// Calls `body(function)`.
  template <class Body>
  WOOTZ_INLINE void with(Body body) const {
    if (is_fusable(activation)) return with_fused_gate(activation, body);
    body([*this](float first, float second) {
      if (activation == Activation::fatrelu) return (first <= limit ? 0 : first) * second;
      const bool clamps = activation == Activation::swigluoai;
      const float gate = clamps ? (first > limit ? limit : first) : second;
      return times_sigmoid(gate, clamps ? alpha * gate : gate) * (clamps ? clamp(second, -limit, limit) + 1 : first);
    });
  }

  WOOTZ_INLINE float operator()(float first, float second) const {
    with([&](auto function) { first = function(first, second); });
    return first;
  }
};

/// Refuses an `alpha` or a `limit` that the activation would ignore.
template <class Args>
void check_activation_options(const Check& check, const Args& args) {
  const bool swiglu = args.activation == Activation::swigluoai;
  check.that(swiglu || args.alpha == Args{}.alpha, "alpha is ", args.alpha, ", expected it only with swigluoai");
  check.that(swiglu || args.activation == Activation::fatrelu || args.limit == 0, "limit is ", args.limit,
             ", expected it only with swigluoai or fatrelu");
}

void cuda_activate(Context& context, const ActivationArgs& args);
void cpu_activate(Context& context, const ActivationArgs& args);

inline int64_t result_width(const ActivationArgs& args) {
  return args.x.shape[1] / (inputs_of(args.activation) == Inputs::one ? 1 : 2);
}

}  // namespace wootz
