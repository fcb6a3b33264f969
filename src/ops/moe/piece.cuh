// Eight neighbouring 16-bit activations of a row, in one lane. The next lane has the next eight.
#pragma once

#include <array>

#include "device/mma.cuh"
#include "device/reduce.cuh"
#include "ops/moe/rounding.h"

namespace wootz {

/// From byte `at` of a row of `bytes`, with zeros past its end.
WOOTZ_DEVICE uint4 load_piece(const char* row, int64_t at, int64_t bytes, bool aligned) {
  if (aligned && at + kPieceBytes <= bytes) return *reinterpret_cast<const uint4*>(row + at);
  uint64_t low = 0, high = 0;
#pragma unroll 1
  for (int i = static_cast<int>(clamp<int64_t>(bytes - at, 0, kPieceBytes)) - 1; i >= 0; --i) {
    high = high << 8 | low >> 56, low = low << 8 | static_cast<uint8_t>(row[at + i]);
  }
  return bit_cast<uint4>(ulonglong2{low, high});
}

struct RowPiece {
  static constexpr int kValues = 8;
  float values[kValues];

  RowPiece() = default;

  WOOTZ_DEVICE RowPiece(uint4 bits, DType dtype) {
    auto widen = [&]<class T>(T) {
      const auto narrow = bit_cast<std::array<T, kValues>>(bits);
      for (int i = 0; i < kValues; ++i) values[i] = float(narrow[i]);
    };
    dtype == DType::float16 ? widen(Float16{}) : widen(BFloat16{});
  }

  WOOTZ_DEVICE uint4 bits(DType dtype) const {
    auto narrow = [&]<class T>(T) {
      auto pair = [&](int i) { return make_pair<T>(values[i], values[i + 1]); };
      return uint4{pair(0), pair(2), pair(4), pair(6)};
    };
    return dtype == DType::float16 ? narrow(Float16{}) : narrow(BFloat16{});
  }

  WOOTZ_DEVICE float largest() const {
    float result = 0;
    for (float value : values) result = fmaxf(result, fabsf(value));
    return result;
  }

  /// By whole warps. `scale` is the row's, or else becomes the group's.
  WOOTZ_DEVICE uint2 to_fp8(const Rounding& rounding, float& scale) const {
    if (rounding.by_group) scale = rounding.measured_scale(warp_reduce<kFp8ChunkColumns / kValues>(largest(), Max{}));
    const float inverse = __frcp_rn(scale);
    auto scaled = [&](int i) {
      const float product = values[i] * inverse;
      // One correction makes it the rounded quotient.
      return rounding.fixed ? product : fmaf(fmaf(-product, scale, values[i]), inverse, product);
    };
    auto four = [&](int i) -> uint32_t {
      return make_e4m3_pair(scaled(i), scaled(i + 1)) | make_e4m3_pair(scaled(i + 2), scaled(i + 3)) << 16;
    };
    return {four(0), four(4)};
  }

  /// By whole warps.
  WOOTZ_DEVICE RowPiece& to_nvfp4(float global) {
    uint32_t most = 0;
    for (float value : values) most = max(most, magnitude_bits(value));
    Rounding::to_nvfp4(values, kValues, warp_reduce<kNvfp4Group / kValues>(most, Max{}), global);
    return *this;
  }
};

}  // namespace wootz
