// The few helpers that host code and kernels both use.
#pragma once

#include <bit>
#include <cstdint>
#include <sstream>

#include "wootz/error.h"

#ifdef __CUDACC__
#define WOOTZ_DEVICE __device__ __forceinline__
#define WOOTZ_INLINE __host__ __device__ __forceinline__
#else
#define WOOTZ_INLINE inline
#endif

namespace wootz {

#ifdef __CUDA_ARCH__
inline constexpr bool kOnDevice = true;
#else
inline constexpr bool kOnDevice = false;
#endif

/// For kernels that are built for every card.
#if __CUDA_ARCH__ >= 900
inline constexpr bool kHasTma = true, kHasClusters = true;
#else
inline constexpr bool kHasTma = false, kHasClusters = false;
#endif

template <class A, class B>
WOOTZ_INLINE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
WOOTZ_INLINE constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

template <class T>
WOOTZ_INLINE constexpr T clamp(T value, T low, T high) {
  return value < low ? low : (value > high ? high : value);
}

template <class To, class From>
WOOTZ_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void fail(Error::Kind kind, const Parts&... parts) {
  throw Error(kind, concat(parts...));
}

}  // namespace wootz
