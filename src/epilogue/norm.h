// A thread's sum of squares. The norm's own kernel and the one inside `linear` add them alike, and so give the same
// bits where both have kNormWarps.
#pragma once

#include "core/numbers.h"
#include "device/shared.cuh"

namespace wootz {

class Squares {
 public:
  template <int kCount, class Values>
  WOOTZ_DEVICE void add(const Values& values) {
    for (int j = 0; j < kCount; ++j) sums_[j % 4] = fmaf(float(values[j]), float(values[j]), sums_[j % 4]);
  }

  WOOTZ_DEVICE float sum() const { return (sums_[0] + sums_[1]) + (sums_[2] + sums_[3]); }

 private:
  float sums_[4] = {};
};

}  // namespace wootz
