// Reductions in a fixed order. Every thread gets the result.
#pragma once

#include "device/shared.cuh"

namespace wootz {

struct Sum {
  template <class T>
  WOOTZ_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  WOOTZ_DEVICE T operator()(T a, T b) const {
    return max(a, b);
  }
};

/// Over each kLanes neighbouring lanes.
template <int kLanes = kWarp, class T, class Combine>
WOOTZ_DEVICE T warp_reduce(T value, Combine combine) {
  for (int distance = kLanes / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(~0U, value, distance));
  return value;
}

/// The sum over this lane and those before it.
template <class T>
WOOTZ_DEVICE T warp_scan(T value) {
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T before = __shfl_up_sync(~0U, value, distance);
    if (lane_index() >= distance) value += before;
  }
  return value;
}

/// Over a block of whole warps, where zero changes nothing. Once in a kernel, or with a barrier between calls.
template <class T, class Combine>
WOOTZ_DEVICE T block_reduce(T value, Combine combine) {
  __shared__ T of_warp[kWarp];
  value = warp_reduce(value, combine);
  if (lane_index() == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  return warp_reduce(lane_index() < blockDim.x / kWarp ? of_warp[lane_index()] : T{}, combine);
}

}  // namespace wootz
