// Copies from global to shared memory that every card can make.
#pragma once

#include "device/shared.cuh"

namespace wootz {

/// How soon L2 may drop what a copy reads. The values are those that `createpolicy.fractional` gives.
enum class Eviction : uint64_t {
  normal = 0x1000000000000000,
  first = 0x12F0000000000000,  ///< For data that is read once.
};

/// Starts to copy one aligned vector. If `bytes` is 0, it becomes zeros instead.
WOOTZ_DEVICE void copy_async(SharedAddress to, const void* from, int bytes = kVectorBytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

/// The compiler would make a branch of this condition.
WOOTZ_DEVICE void copy_async_if(bool wanted, SharedAddress to, const void* from, int bytes) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }"
               :
               : "r"(to), "l"(from), "r"(bytes), "r"(int{wanted})
               : "memory");
}

/// `copy_async` for 8 or 16 bytes. Unless they are `real`, the source is not read.
///
/// If `to` is a sum with a uniform term, ptxas 13.0 encodes a copy with an eviction as an illegal instruction. So that
/// is given only for Hopper, whose machine code a test checks.
template <int kBytes>
WOOTZ_DEVICE void copy_or_zero(SharedAddress to, const void* from, bool real, Eviction eviction) {
#define WOOTZ_COPY(kind, hint)                                                                         \
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async." kind " [%0], [%1], %3, p" hint "; }"  \
               :                                                                                       \
               : "r"(to), "l"(from), "r"(int{real}), "n"(kBytes), "l"(static_cast<uint64_t>(eviction)) \
               : "memory")
  if constexpr (kBytes < kVectorBytes) {
    WOOTZ_COPY("ca.shared.global", "");
  } else {
#if __CUDA_ARCH__ == 900
    WOOTZ_COPY("cg.shared.global.L2::cache_hint", ", %4");
#else
    WOOTZ_COPY("cg.shared.global", "");
#endif
  }
#undef WOOTZ_COPY
}

WOOTZ_DEVICE void prefetch_line(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from) : "memory"); }

/// `copy_async` for any address and any `bytes`. Unless both are `aligned`, it is slow, and done on return.
WOOTZ_DEVICE void copy_vector(SharedAddress to, const void* from, int bytes, bool aligned) {
  if (aligned) return copy_async(to, from, bytes);
#pragma unroll 1
  for (int i = 0; i < kVectorBytes; ++i) shared<char>(to + i) = i < bytes ? static_cast<const char*>(from)[i] : 0;
}

WOOTZ_DEVICE void copy_float(SharedAddress to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

/// An aligned vector of global memory, or else four times `otherwise`. It costs no branch, and nothing waits for it
/// here.
WOOTZ_DEVICE uint4 load_vector_if(bool wanted, const void* from, uint32_t otherwise) {
  uint4 vector = {otherwise, otherwise, otherwise, otherwise};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%5]; }"
               : "+r"(vector.x), "+r"(vector.y), "+r"(vector.z), "+r"(vector.w)
               : "r"(int{wanted}), "l"(from)
               : "memory");
  return vector;
}

/// A store of up to 16 bytes to global memory. The compiler would make a branch of it, which costs a lone warp some 40
/// cycles. A byte comes in the narrowest register.
template <class T>
WOOTZ_DEVICE void store_if(bool wanted, T* to, std::conditional_t<sizeof(T) == 1, uint16_t, T> value) {
#define WOOTZ_STORE(type, values, ...)                                                           \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global." type " [%1], " values "; }" \
               :                                                                                 \
               : "r"(int{wanted}), "l"(to), __VA_ARGS__                                          \
               : "memory")
  if constexpr (sizeof(T) == 1) {
    WOOTZ_STORE("b8", "%2", "h"(value));
  } else if constexpr (sizeof(T) == 2) {
    WOOTZ_STORE("b16", "%2", "h"(value));
  } else if constexpr (sizeof(T) == 4) {
    WOOTZ_STORE("b32", "%2", "r"(bit_cast<uint32_t>(value)));
  } else if constexpr (sizeof(T) == 8) {
    WOOTZ_STORE("v2.b32", "{%2, %3}", "r"(value.x), "r"(value.y));
  } else {
    WOOTZ_STORE("v4.f32", "{%2, %3, %4, %5}", "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w));
  }
#undef WOOTZ_STORE
}

/// Closes a group of the copies that this thread has started.
WOOTZ_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until only this thread's last kPending groups are under way.
template <int kPending>
WOOTZ_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// Waits for all the copies that this thread has started.
WOOTZ_DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// From byte `at` of a row of `bytes`, with zeros past its end. It passes L1.
WOOTZ_DEVICE uint4 load_vector(const char* row, int64_t at, int64_t bytes, bool aligned) {
  if (aligned && at + kVectorBytes <= bytes) return __ldcg(reinterpret_cast<const uint4*>(row + at));
  uint64_t low = 0, high = 0;
#pragma unroll 1
  for (int i = static_cast<int>(clamp<int64_t>(bytes - at, 0, kVectorBytes)) - 1; i >= 0; --i) {
    high = high << 8 | low >> 56, low = low << 8 | static_cast<uint8_t>(__ldcg(row + at + i));
  }
  return bit_cast<uint4>(ulonglong2{low, high});
}

}  // namespace wootz
