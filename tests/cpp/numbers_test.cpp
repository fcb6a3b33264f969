#include "core/numbers.h"

#include <gtest/gtest.h>

#include <climits>

#include "core/divisor.h"

namespace wootz {
namespace {

/// Checks each code up to `last` against the format's definition, and the rounding on either side of each midpoint.
template <class T>
void check_format(int mantissa_bits, int bias, unsigned last) {
  using Bits = decltype(T::bits);
  auto value_of = [&](unsigned code) {
    const unsigned one = 1U << mantissa_bits, exponent = code / one;
    return std::ldexp(static_cast<float>(code % one + (exponent ? one : 0)),
                      static_cast<int>(std::max(exponent, 1U)) - bias - mantissa_bits);
  };
  for (unsigned code = 0; code <= last; ++code) {
    const float value = value_of(code);
    ASSERT_EQ(float(bit_cast<T>(static_cast<Bits>(code))), value) << code;
    ASSERT_EQ(T(value).bits, code);
    ASSERT_EQ(float(T(-value)), -value);
    if (code == last) break;
    const float middle = value + (value_of(code + 1) - value) / 2;
    ASSERT_EQ(T(std::nextafter(middle, 0.0f)).bits, code);
    ASSERT_EQ(T(middle).bits, code + code % 2);
    ASSERT_EQ(T(std::nextafter(middle, INFINITY)).bits, code + 1);
  }
}

TEST(Numbers, EveryCodeAndEveryTie) {
  check_format<BFloat16>(7, 127, 0x7F7F);
  check_format<Float16>(10, 15, 0x7BFF);
  check_format<E4M3>(3, 7, 0x7E);
  check_format<E2M1>(1, 1, 7);
}

TEST(Numbers, BeyondTheRange) {
  EXPECT_EQ(rounded<Float16>(65519), 65504);
  EXPECT_EQ(rounded<Float16>(-65520), -INFINITY);
  EXPECT_EQ(rounded<E4M3>(INFINITY), 448);
  EXPECT_EQ(rounded<E2M1>(-100), -6);
  for (const float nan : {rounded<BFloat16>(NAN), rounded<Float16>(NAN), rounded<E4M3>(NAN)}) {
    EXPECT_TRUE(std::isnan(nan));
  }
}

TEST(Divisor, IsExactAroundEveryMultiple) {
  constexpr uint32_t kMost = INT_MAX;
  for (const uint32_t value : {1U, 2U, 3U, 7U, 132U, 641U, 65'537U, (1U << 30) + 1, kMost}) {
    const Divisor divisor(value);
    for (const uint32_t dividend : {0U, value - 1, value, kMost / value * value - 1, kMost / value * value, kMost}) {
      EXPECT_EQ(dividend / divisor, dividend / value) << dividend << " / " << value;
      EXPECT_EQ(dividend % divisor, dividend % value) << dividend << " % " << value;
    }
  }
}

}  // namespace
}  // namespace wootz
