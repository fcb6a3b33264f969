// FP8 as operands of `mma.sync`, on cards with FP8 tensor cores and on those without.
#pragma once

#include <array>

#include "device/mma.cuh"

// Only a card's or a family's own target has the conversion. CUDA 12.8 has no macro for all of those.
#if __CUDA_ARCH__ >= 1000 && (defined(__CUDA_ARCH_FAMILY_SPECIFIC__) || defined(__CUDA_ARCH_FEAT_SM100_ALL) || \
                              defined(__CUDA_ARCH_FEAT_SM101_ALL) || defined(__CUDA_ARCH_FEAT_SM120_ALL))
#define WOOTZ_CONVERTS_E2M1 1
#include <cuda_fp4.h>
#endif

namespace wootz {

/// An upcast value is its FP8 value divided by this.
template <class T>
inline constexpr float kUpcastScale = kIsFloat16<T> ? 256 : 1;

/// Two of the bytes, by moving their bits. NaN's code becomes a finite number.
template <class T, int kLow, int kHigh>
WOOTZ_DEVICE uint32_t upcast(uint32_t bytes) {
  uint32_t extended;  // By their signs.
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(bytes), "n"(0x8080 | kLow * 0x11 | kHigh * 0x1100));
  if constexpr (kIsFloat16<T>) return extended << 7 & 0xBF80BF80;
  return scale_pair<T, 0>(extended << 4 & 0x87F087F0, 0x7B80);  // Times 2^120.
}

/// Bytes 2 * half and the next.
template <class T>
WOOTZ_DEVICE uint32_t upcast_pair(uint32_t bytes, int half) {
  return half ? upcast<T, 2, 3>(bytes) : upcast<T, 0, 1>(bytes);
}

/// The A operand whose rows g and g + 8 have these four values each.
template <class T>
WOOTZ_DEVICE uint4 upcast_operand(uint32_t first, uint32_t second) {
  return {upcast_pair<T>(first, 0), upcast_pair<T>(second, 0), upcast_pair<T>(first, 1), upcast_pair<T>(second, 1)};
}

/// As for 16-bit values, but 32 deep, with four values to a register.
template <>
WOOTZ_DEVICE void mma<E4M3>(float* c, const uint4& a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 890
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#else
  auto upcast_x = [](uint32_t bytes, int half) {
    // Adding one to NaN's code carries into the top bit.
    const uint32_t is_nan = ((bytes & 0x7F7F7F7F) + 0x01010101) >> 7 & 0x01010101;
    return upcast_pair<BFloat16>(bytes, half) | __byte_perm(is_nan, 0, half ? 0x4342 : 0x4140) * 0x7FFF;
  };
  mma<BFloat16>(c, upcast_operand<BFloat16>(a.x, a.y), upcast_x(b0, 0), upcast_x(b0, 1));
  mma<BFloat16>(c, upcast_operand<BFloat16>(a.z, a.w), upcast_x(b1, 0), upcast_x(b1, 1));
#endif
}

/// The values of a word's eight codes, two at a time.
template <class T>
WOOTZ_DEVICE std::array<uint32_t, 4> upcast_e2m1(uint32_t codes) {
  std::array<uint32_t, 4> pairs;
#ifdef WOOTZ_CONVERTS_E2M1
  for (int i = 0; i < 4; ++i) {
    const __half2_raw pair = __nv_cvt_fp4x2_to_halfraw2(static_cast<uint8_t>(codes >> 8 * i), __NV_E2M1);
    pairs[i] = pair.x | uint32_t{pair.y} << 16;
  }
#else
  for (int i = 0; i < 2; ++i, codes >>= 16) {
    // Each value's float16 has only a high byte, which is looked up.
    const uint32_t bytes =
        __byte_perm(0x3E3C3800, 0x46444240, codes & 0x7777) | __byte_perm(0x8000, 0, codes >> 3 & 0x1111);
    pairs[2 * i] = __byte_perm(bytes, 0, 0x1404), pairs[2 * i + 1] = __byte_perm(bytes, 0, 0x3424);
  }
#endif
  if constexpr (!kIsFloat16<T>) {
    // The middle three bits of these exponents are equal, and bfloat16 has three more of them.
    for (uint32_t& pair : pairs) pair = (pair & 0xF800F800) | (pair >> 3 & 0x07FF07FF);
  }
  return pairs;
}

}  // namespace wootz
