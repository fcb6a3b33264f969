// The arithmetic of one token of the recurrence: a warp convolves a head, and eight lanes update a row of its state.
#pragma once

#include "device/reduce.cuh"
#include "epilogue/activation.h"
#include "ops/delta/problem.h"

namespace wootz::delta {

/// A lane's four columns after the convolution and SiLU, with `taps` by column and a `window` by token.
template <class Taps, class Four>
WOOTZ_DEVICE float4 convolved(const Taps& taps, const Four (&window)[kMaxTaps], bool to_unit_vector) {
  float x[4], squares = 0;
  for (int c = 0; c < 4; ++c) {
    float sum = 0;
    for (int i = 0; i < kMaxTaps; ++i) sum = fmaf(float(taps[c * kMaxTaps + i]), float(window[i][c]), sum);
    x[c] = times_sigmoid(sum, sum), squares = fmaf(x[c], x[c], squares);
  }
  const float scale = to_unit_vector ? rsqrtf(warp_reduce(squares, Sum{}) + kUnitEps) : 1;
  return {x[0] * scale, x[1] * scale, x[2] * scale, x[3] * scale};
}

/// A lane's share of a row of a state, or of a q or a k.
struct alignas(16) Columns {
  static constexpr int kLanes = 8, kFours = kMaxDim / kLanes / 4;
  float values[4 * kFours];

  /// Where its j-th four lies.
  WOOTZ_DEVICE static int first(int j) { return (j * kLanes + threadIdx.x % kLanes) * 4; }

  WOOTZ_DEVICE static Columns of(const float* row) {
    Columns own;
    for (int j = 0; j < kFours; ++j)
      reinterpret_cast<float4*>(own.values)[j] = *reinterpret_cast<const float4*>(row + first(j));
    return own;
  }

  /// Over the whole row.
  WOOTZ_DEVICE float dot(const Columns& other) const {
    float sums[2] = {};
    for (int j = 0; j < 4 * kFours; ++j) sums[j % 2] = fmaf(values[j], other.values[j], sums[j % 2]);
    return warp_reduce<kLanes>(sums[0] + sums[1], Sum{});
  }

  /// `v` is the row's value, and `gates` the decay and beta.
  template <class State>
  WOOTZ_DEVICE void update(const Columns& k, float v, float2 gates) {
    const float decay = gates.x, change = fmaf(-decay, dot(k), v) * gates.y;
    for (int j = 0; j < 4 * kFours; ++j) values[j] = rounded<State>(fmaf(change, k.values[j], decay * values[j]));
  }
};

}  // namespace wootz::delta
