// Shared memory by 32-bit address, which keeps index arithmetic narrow and is what the asynchronous instructions take.
#pragma once

#include "core/common.h"

namespace wootz {

inline constexpr int kWarp = 32;

/// The unit of asynchronous copies and of the widest loads.
inline constexpr int kVectorBytes = 16;

using SharedAddress = uint32_t;

WOOTZ_DEVICE SharedAddress dynamic_shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return static_cast<SharedAddress>(__cvta_generic_to_shared(memory));
}

template <class T>
WOOTZ_DEVICE T& shared(SharedAddress address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

/// nvcc 13.0 may never finish if this is a plain load.
WOOTZ_DEVICE void load_two(float* to, SharedAddress from) {
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(to[0]), "=f"(to[1]) : "r"(from) : "memory");
}

/// Without a branch, for which the compiler would copy the code that follows.
WOOTZ_DEVICE float2 load_two_or_ones(bool wanted, SharedAddress from) {
  float2 v = {1, 1};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.shared.v2.f32 {%0, %1}, [%2]; }"
               : "+f"(v.x), "+f"(v.y)
               : "r"(from), "r"(int{wanted})
               : "memory");
  return v;
}

WOOTZ_DEVICE void store_four(SharedAddress to, float4 v) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(to), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w) : "memory");
}

/// The byte offset of a 16-byte vector of a row, in TMA's 128-byte swizzle. The same vector of 8 rows then
/// falls on 8 different banks.
WOOTZ_DEVICE int swizzled(int row, int vector) { return row * 128 + (vector ^ (row & 7)) * kVectorBytes; }

/// Tells the compiler that all lanes agree on a value, and keeps it from working that out anew at each use.
template <class T>
WOOTZ_DEVICE T uniform(T value) {
  return __shfl_sync(~0U, value, 0);
}

/// By whole warps.
WOOTZ_DEVICE int warp_index() { return uniform(threadIdx.x / kWarp); }

WOOTZ_DEVICE int lane_index() { return threadIdx.x % kWarp; }

/// Makes the compiler compute `value` by here, rather than where it is next used.
template <class T>
WOOTZ_DEVICE void pin(T& value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
}

WOOTZ_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)); }

}  // namespace wootz
