// A thread's sum of squares. The norm's own kernel and the one inside `linear` add them alike, and so give the same
// bits where both have kNormWarps.
#pragma once

#include "core/numbers.h"

namespace wootz {

/// What the norm inside `linear` takes, and the warps that share a row there.
inline constexpr int kMostNormalizedColumns = 8192, kNormWarps = 8;

class Squares {
 public:
  template <int kCount, class Values>
  WOOTZ_INLINE void add(const Values& values) {
    for (int j = 0; j < kCount; ++j) sums_[j % 4] = fmaf(float(values[j]), float(values[j]), sums_[j % 4]);
  }

  WOOTZ_INLINE float sum() const { return (sums_[0] + sums_[1]) + (sums_[2] + sums_[3]); }

 private:
  float sums_[4] = {};
};

}  // namespace wootz
