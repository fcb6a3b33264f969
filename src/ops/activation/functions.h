// The activation functions, for their own kernels and for the epilogues that fuse them.
#pragma once

#include "core/numbers.h"

namespace wootz {

/// Written as torch writes it, so that the bits agree.
WOOTZ_INLINE float silu(float x) { return x / (1.0f + expf(-x)); }

template <class T>
WOOTZ_INLINE T silu_and_mul(T gate, T value) {
  return T(rounded<T>(silu(float(gate))) * float(value));
}

}  // namespace wootz
