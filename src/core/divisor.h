// Division by a number that the host knows. A GPU takes some hundred cycles to divide, and a few to multiply.
#pragma once

#include "core/common.h"

namespace wootz {

/// Exact for dividends and divisors below 2^31.
class Divisor {
 public:
  Divisor() : Divisor(1) {}

  explicit Divisor(int64_t value)
      : value_(static_cast<uint32_t>(value)),
        shift_(31 + std::bit_width(value_ - 1)),
        multiplier_(static_cast<uint32_t>(ceil_div(uint64_t{1} << shift_, value_))) {}

  WOOTZ_INLINE int value() const { return static_cast<int>(value_); }

  WOOTZ_INLINE friend int operator/(uint32_t dividend, const Divisor& d) {
    return static_cast<int>(uint64_t{dividend} * d.multiplier_ >> d.shift_);
  }
  WOOTZ_INLINE friend int operator%(uint32_t dividend, const Divisor& d) {
    return static_cast<int>(dividend - dividend / d * d.value_);
  }

 private:
  uint32_t value_, shift_, multiplier_;
};

}  // namespace wootz
