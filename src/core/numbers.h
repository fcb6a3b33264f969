// The number formats, with the same conversions on the host and on the device. All round to nearest, ties to even.
#pragma once

#include <cmath>

#include "core/common.h"

namespace wootz {

/// Conversions between float and the magnitude bits of a smaller format with subnormals.
template <int kMantissaBits, int kBias>
struct SmallFloat {
  static constexpr int kShift = 23 - kMantissaBits;
  static constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  static constexpr uint32_t kMinNormal = kRebias + (1 << 23);

  WOOTZ_INLINE static float upcast(uint32_t code) {
    // A subnormal is what the same mantissa would be under exponent 1, less the leading one.
    const uint32_t bits = (code << kShift) + kRebias;
    const float subnormal = bit_cast<float>(bits + (1 << 23)) - bit_cast<float>(uint32_t{kMinNormal});
    return code >> kMantissaBits ? bit_cast<float>(bits) : subnormal;
  }

  /// `magnitude` must be finite and in range.
  WOOTZ_INLINE static uint32_t downcast(float magnitude) {
    const auto bits = bit_cast<uint32_t>(magnitude);
    if (bits < kMinNormal) {
      // Adding a number whose last place is the format's smallest step makes the hardware round.
      constexpr uint32_t kRounder = kMinNormal + (uint32_t{kShift} << 23);
      return bit_cast<uint32_t>(magnitude + bit_cast<float>(uint32_t{kRounder})) - kRounder;
    }
    return (bits - kRebias + (1 << (kShift - 1)) - 1 + (bits >> kShift & 1)) >> kShift;
  }
};

WOOTZ_INLINE uint32_t sign_of(float value) { return bit_cast<uint32_t>(value) >> 31; }

WOOTZ_INLINE float with_sign(float magnitude, uint32_t sign) {
  return bit_cast<float>(bit_cast<uint32_t>(magnitude) | sign << 31);
}

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;

  WOOTZ_INLINE explicit BFloat16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto wide = bit_cast<uint32_t>(value);
    bits = std::isnan(value) ? 0x7FFF : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
#endif
  }

  WOOTZ_INLINE explicit operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;

  WOOTZ_INLINE explicit Float16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    // Clamped to 2^16, whose code is that of infinity.
    bits =
        std::isnan(value) ? 0x7FFF : sign_of(value) << 15 | SmallFloat<10, 15>::downcast(fminf(fabsf(value), 0x1p16f));
#endif
  }

  WOOTZ_INLINE explicit operator float() const {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const uint32_t code = bits & 0x7FFF;
    const float magnitude = code < 0x7C00 ? SmallFloat<10, 15>::upcast(code) : bit_cast<float>(0x7F800000 | code << 13);
    return with_sign(magnitude, bits >> 15);
#endif
  }
};

/// FP8 with no infinity. Conversion saturates.
struct E4M3 {
  static constexpr float kMax = 448;
  static constexpr uint32_t kNan = 0x7F;
  uint8_t bits;

  E4M3() = default;

  WOOTZ_INLINE explicit E4M3(float value)
      : bits(value != value ? kNan : sign_of(value) << 7 | SmallFloat<3, 7>::downcast(fminf(fabsf(value), kMax))) {}

  WOOTZ_INLINE explicit operator float() const {
    const uint32_t code = bits & 0x7F;
    return code == kNan ? NAN : with_sign(SmallFloat<3, 7>::upcast(code), bits >> 7);
  }
};

/// FP4, in the low half of `bits`: 0, 0.5, 1, 1.5, 2, 3, 4, 6 and a sign. Conversion saturates, NaN included.
struct E2M1 {
  static constexpr float kMax = 6;
  uint8_t bits;

  E2M1() = default;

  WOOTZ_INLINE explicit E2M1(float value)
      : bits(sign_of(value) << 3 | SmallFloat<1, 1>::downcast(fminf(fabsf(value), kMax))) {}

  WOOTZ_INLINE explicit operator float() const { return with_sign(SmallFloat<1, 1>::upcast(bits & 7), bits >> 3); }
};

/// The columns that share a scale in NVFP4.
inline constexpr int kNvfp4Group = 16;

/// `value` rounded to T, as a float again.
template <class T>
WOOTZ_INLINE float rounded(float value) {
  return float(T(value));
}

}  // namespace wootz
