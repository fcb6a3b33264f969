// The kernels of `gate`, and the arithmetic that they share.
#pragma once

#include "core/divisor.h"
#include "core/view.h"
#include "epilogue/activation.h"

namespace wootz {

void check_op(const Context& context, const GateArgs& args);

void cuda_gate(Context& context, const GateArgs& args);

template <class T>
struct Gating {
  View<const T> x;
  View<const T, 3> gates;
  const T* weight;
  Divisor run, dim;
  Activation activation;
  float eps;

  explicit Gating(const GateArgs& args)
      : x(args.x),
        gates(args.gates),
        weight(data_of<const T>(args.weight)),
        run(std::max<int64_t>(args.gates.shape[2], 1)),
        dim(std::max<int64_t>(args.weight.shape[0], 1)),
        activation(args.activation),
        eps(static_cast<float>(args.eps)) {}

  WOOTZ_INLINE const T* gate_of(int64_t token, int column) const {
    return gates.row(token, column / run) + column % run;
  }

  /// What normalises values with this sum of squares.
  WOOTZ_INLINE float scale_of(float squares) const {
    return 1 / sqrtf(squares / static_cast<float>(dim.value()) + eps);
  }

  /// Calls `body(function)`, for a `function(gate, value)`.
  template <class Body>
  WOOTZ_INLINE void with_function(Body body) const {
    if (activation != Activation::sigmoid) return with_fused_gate(activation, body);
    body([](float gate, float value) { return times_sigmoid(value, gate); });
  }

  /// Calls `store(column, result)` from `first` to `end`, one by one.
  template <class Store>
  WOOTZ_INLINE void compute(int64_t token, int first, int end, Store store) const {
    const T* row = x.row(token);
    float scale = 1;
#pragma unroll 1
    for (int column = first; column < end; ++column) {
      const int within = column % dim;
      if (weight && (within == 0 || column == first)) {
        float squares = 0;
        for (int i = column - within; i < column - within + dim.value(); ++i) squares += float(row[i]) * float(row[i]);
        scale = scale_of(squares);
      }
      const float value = float(row[column]) * (weight ? scale * float(weight[within]) : 1);
      with_function([&](auto function) { store(column, T(function(float(*gate_of(token, column)), value))); });
    }
  }
};

}  // namespace wootz
