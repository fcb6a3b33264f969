// From a word of packed NVFP4 codes to a register of a tensor core operand.
#pragma once

#include "device/mma.cuh"
#include "formats/nvfp4.h"

namespace wootz::nvfp4 {

/// Two weights, divided by kDequantizedScale. `scales` is from `dequantize_scales`.
template <class T, int kSide>
WOOTZ_DEVICE uint32_t scaled_field(uint32_t word, int half, uint32_t scales) {
  const uint32_t pair = dequantize_field(word, 2 * half + kSide);
  // float16's exponent ends three bits higher, and the codes are then their values times 2^-14.
  return scale_pair<T, kSide>(kIsFloat16<T> ? (pair & 0x80008000) | (pair << 3 & 0x0E000E00) : pair, scales);
}

/// A scale group as an operand. Word t of a pair has just what lane 4g + t must hold.
template <class T>
WOOTZ_DEVICE uint4 group_operand(uint32_t word, uint32_t packed_scales, int tile) {
  const uint32_t scales = dequantize_scales<T>(packed_scales, tile);
  return {scaled_field<T, 0>(word, 0, scales), scaled_field<T, 1>(word, 0, scales), scaled_field<T, 0>(word, 1, scales),
          scaled_field<T, 1>(word, 1, scales)};
}

}  // namespace wootz::nvfp4
