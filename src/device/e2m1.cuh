// NVFP4's codes in their natural order, as operands of `mma.sync`.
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

/// The values of a word's eight codes, two at a time.
template <class T>
WOOTZ_DEVICE std::array<uint32_t, 4> widen_e2m1(uint32_t codes) {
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
