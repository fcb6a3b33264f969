// Copies from global to shared memory that every card can make.
#pragma once

#include "device/shared.cuh"

namespace wootz {

/// Starts to copy one aligned piece. If `bytes` is 0, it becomes zeros instead.
WOOTZ_DEVICE void copy_async(SharedAddress to, const void* from, int bytes = kPieceBytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

/// The same for 8 or 16 bytes. Unless they are `real`, the source is not read.
template <int kBytes>
WOOTZ_DEVICE void copy_or_zero(SharedAddress to, const void* from, bool real) {
#define WOOTZ_COPY(level)                                                                                    \
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async." level ".shared.global [%0], [%1], %3, p; }" \
               :                                                                                             \
               : "r"(to), "l"(from), "r"(int{real}), "n"(kBytes)                                             \
               : "memory")
  if constexpr (kBytes == kPieceBytes) {
    WOOTZ_COPY("cg");
  } else {
    WOOTZ_COPY("ca");
  }
#undef WOOTZ_COPY
}

/// `copy_async` for any address and any `bytes`. Unless both are `aligned`, it is slow, and done on return.
WOOTZ_DEVICE void copy_piece(SharedAddress to, const void* from, int bytes, bool aligned) {
  if (aligned) return copy_async(to, from, bytes);
#pragma unroll 1
  for (int i = 0; i < kPieceBytes; ++i) shared<char>(to + i) = i < bytes ? static_cast<const char*>(from)[i] : 0;
}

WOOTZ_DEVICE void copy_float(SharedAddress to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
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

}  // namespace wootz
