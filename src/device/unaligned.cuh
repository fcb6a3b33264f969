// Loads from rows of any address and width.
#pragma once

#include "device/shared.cuh"

namespace wootz {

/// From byte `at` of a row of `bytes`, with zeros past its end. It passes L1.
WOOTZ_DEVICE uint4 load_piece(const char* row, int64_t at, int64_t bytes, bool aligned) {
  if (aligned && at + kPieceBytes <= bytes) return __ldcg(reinterpret_cast<const uint4*>(row + at));
  uint64_t low = 0, high = 0;
#pragma unroll 1
  for (int i = static_cast<int>(clamp<int64_t>(bytes - at, 0, kPieceBytes)) - 1; i >= 0; --i) {
    high = high << 8 | low >> 56, low = low << 8 | static_cast<uint8_t>(__ldcg(row + at + i));
  }
  return bit_cast<uint4>(ulonglong2{low, high});
}

}  // namespace wootz
