// FP8 as operands of `mma.sync`, on cards with FP8 tensor cores and on those without.
#pragma once

#include "device/mma.cuh"

namespace wootz {

/// A widened value is its FP8 value divided by this.
template <class T>
inline constexpr float kWidenedScale = kIsFloat16<T> ? 256 : 1;

/// Two of the bytes, by moving their bits. NaN's code becomes a finite number.
template <class T, int kLow, int kHigh>
WOOTZ_DEVICE uint32_t widen(uint32_t bytes) {
  uint32_t extended;  // By their signs.
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(bytes), "n"(0x8080 | kLow * 0x11 | kHigh * 0x1100));
  if constexpr (kIsFloat16<T>) return extended << 7 & 0xBF80BF80;
  return scale_pair<T, 0>(extended << 4 & 0x87F087F0, 0x7B80);  // Times 2^120.
}

/// Bytes 2 * half and the next.
template <class T>
WOOTZ_DEVICE uint32_t widen_pair(uint32_t bytes, int half) {
  return half ? widen<T, 2, 3>(bytes) : widen<T, 0, 1>(bytes);
}

/// The A operand whose rows g and g + 8 have these four values each.
template <class T>
WOOTZ_DEVICE uint4 widen_operand(uint32_t first, uint32_t second) {
  return {widen_pair<T>(first, 0), widen_pair<T>(second, 0), widen_pair<T>(first, 1), widen_pair<T>(second, 1)};
}

/// As for 16-bit values, but 32 deep, with four values to a register.
template <>
WOOTZ_DEVICE void mma<E4M3>(float* c, const uint4& a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 890
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#else
  auto widen_x = [](uint32_t bytes, int half) {
    // Adding one to NaN's code carries into the top bit.
    const uint32_t is_nan = ((bytes & 0x7F7F7F7F) + 0x01010101) >> 7 & 0x01010101;
    return widen_pair<BFloat16>(bytes, half) | __byte_perm(is_nan, 0, half ? 0x4342 : 0x4140) * 0x7FFF;
  };
  mma<BFloat16>(c, widen_operand<BFloat16>(a.x, a.y), widen_x(b0, 0), widen_x(b0, 1));
  mma<BFloat16>(c, widen_operand<BFloat16>(a.z, a.w), widen_x(b1, 0), widen_x(b1, 1));
#endif
}

}  // namespace wootz
