// Eight neighbouring 16-bit activations of a row, in one lane. The next lane has the next eight.
#pragma once

#include <array>

#include "device/copy.cuh"
#include "device/mma.cuh"
#include "device/reduce.cuh"
#include "epilogue/rounding.h"

namespace wootz {

/// The rounded quotient, given the rounded `inverse` of the divisor.
WOOTZ_DEVICE float quotient(float dividend, float divisor, float inverse) {
  const float product = dividend * inverse;
  return fmaf(fmaf(-product, divisor, dividend), inverse, product);
}

/// Makes FP8 codes. It rounds as a division would, without that one's branches for numbers that no scale is.
struct Fp8Coder {
  float scale, inverse;
  bool divides;

  WOOTZ_DEVICE Fp8Coder(float scale, bool divides) : scale(scale), divides(divides) {
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(scale));
    inverse = fmaf(inverse, fmaf(-scale, inverse, 1), inverse);
  }

  /// `Rounding::measured_scale` of a group.
  WOOTZ_DEVICE static float scale_of(float largest, bool power_of_two) {
    const float scale = quotient(fmaxf(largest, kLeastMaximum), E4M3::kMax, 1 / E4M3::kMax);
    return power_of_two ? next_power_of_two(scale) : scale;
  }

  WOOTZ_DEVICE float scaled(float value) const { return divides ? quotient(value, scale, inverse) : value * inverse; }
};

struct RowVector {
  static constexpr int kValues = 8;
  float values[kValues];

  RowVector() = default;

  WOOTZ_DEVICE RowVector(uint4 bits, DType dtype) {
    auto upcast = [&]<class T>(T) {
      const auto narrow = bit_cast<std::array<T, kValues>>(bits);
      for (int i = 0; i < kValues; ++i) values[i] = float(narrow[i]);
    };
    dtype == DType::float16 ? upcast(Float16{}) : upcast(BFloat16{});
  }

  WOOTZ_DEVICE uint4 bits(DType dtype) const {
    auto value = [&](int i) { return values[i]; };
    return dtype == DType::float16 ? make_vector<Float16>(value) : make_vector<BFloat16>(value);
  }

  WOOTZ_DEVICE float largest() const {
    float result = 0;
    for (float value : values) result = fmaxf(result, fabsf(value));
    return result;
  }

  /// By whole warps. `scale` is the row's, or else becomes the group's.
  WOOTZ_DEVICE uint2 to_fp8(const Rounding& rounding, float& scale) const {
    if (rounding.by_group) {
      // A group is half a warp.
      const uint32_t own = bit_cast<uint32_t>(largest());
      const bool low = lane_index() < kWarp / 2;
      const uint32_t first = __reduce_max_sync(~0U, low ? own : 0), second = __reduce_max_sync(~0U, low ? 0 : own);
      scale = Fp8Coder::scale_of(bit_cast<float>(low ? first : second), rounding.power_of_two);
    }
    const Fp8Coder code(scale, !rounding.fixed);
    return make_e4m3_eight([&](int i) { return code.scaled(values[i]); });
  }

  /// By whole warps.
  WOOTZ_DEVICE RowVector& to_nvfp4(float global) {
    uint32_t most = 0;
    for (float value : values) most = max(most, magnitude_bits(value));
    Rounding::to_nvfp4(values, kValues, warp_reduce<kNvfp4Group / kValues>(most, Max{}), global);
    return *this;
  }
};

}  // namespace wootz
