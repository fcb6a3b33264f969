// The batch-invariant order of summation.
//
// Keys lie in runs, whose ends depend on nothing but their positions. Each run has a softmax of its own, and their
// results are blended one by one. A run that a row does not see changes nothing. So a row has the same bits whichever
// tile it is in, and whether one block blends its runs or a later kernel does.
#pragma once

#include <bit>

#include "core/divisor.h"

namespace wootz {

enum class Order { free, in_runs };

/// What a run's length is a multiple of.
inline constexpr int kSplitKeys = 64;

/// A run's softmax takes so many keys at a time.
inline constexpr int kRunStepKeys = 32;

class Runs {
 public:
  /// Without a `length`, the first 32 have kSplitKeys, and each next 16 twice as many as those before.
  Runs() : Runs(0) {}
  explicit Runs(int64_t length) : unit_(length ? length : kSplitKeys), grows_(length == 0) {}

  WOOTZ_INLINE int of(int key) const {
    const unsigned units = key / unit_;
    const int shift = grows_ ? static_cast<int>(std::bit_width(units / (2 * kAlike))) : 0;
    return shift * kAlike + static_cast<int>(units >> shift);
  }

  WOOTZ_INLINE int first_key(int run) const {
    const int shift = grows_ ? std::max(run / kAlike - 1, 0) : 0;
    return ((run - shift * kAlike) << shift) * unit_.value();
  }

 private:
  static constexpr int kAlike = 16;

  Divisor unit_;
  bool grows_;
};

}  // namespace wootz
