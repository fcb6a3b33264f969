// FP8 as operands of `mma.sync`, on cards with FP8 tensor cores and on those without.
#pragma once

#include "device/mma.cuh"

namespace wootz {

/// A widened value is its FP8 value divided by this.
template <class T>
inline constexpr float kWidenedScale = kIsFloat16<T> ? 256 : 1;

/// Bytes 2 * half and the next, by moving their bits. NaN's code becomes a finite number.
template <class T>
WOOTZ_DEVICE uint32_t widen_pair(uint32_t bytes, int half) {
  const uint32_t spread = __byte_perm(bytes, 0, half ? 0x3424 : 0x1404);
  const uint32_t moved = (spread & 0x80008000) | (spread & 0x7F007F00) >> (kIsFloat16<T> ? 1 : 4);
  return kIsFloat16<T> ? moved : scale_pair<T, 0>(moved, 0x7B80);  // Times 2^120.
}

/// The A operand whose rows g and g + 8 have these four values each.
template <class T>
WOOTZ_DEVICE uint4 widen_operand(uint32_t first, uint32_t second) {
  return {widen_pair<T>(first, 0), widen_pair<T>(second, 0), widen_pair<T>(first, 1), widen_pair<T>(second, 1)};
}

/// As for 16-bit values, but 32 deep, with four values to a register.
template <>
WOOTZ_DEVICE void mma<E4M3>(float (&c)[4], const uint4& a, uint32_t b0, uint32_t b1) {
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
