// The arithmetic that joins runs (see runs.h). Every operation is spelled out, so that all kernels get the same bits.
#pragma once

#include "ops/attention/params.cuh"

namespace wootz {

/// A row's runs so far. Its sums are the caller's.
class RunBlend {
 public:
  float largest = -INFINITY;  ///< The log-sum whose weight is 1.
  float total = 0;

  /// Takes in a run, whose total is 1, or before any other, what another blend holds.
  WOOTZ_DEVICE void admit(float log_sum, float own_total = 1) {
    const float next = fmaxf(largest, log_sum), shift = next == -INFINITY ? 0 : next;
    shrink_ = fast_exp2(__fsub_rn(largest, shift)), weight_ = fast_exp2(__fsub_rn(log_sum, shift));
    largest = next;
    add(total, own_total);
  }

  /// One of that run's values.
  WOOTZ_DEVICE void add(float& sum, float value) const { sum = fmaf(weight_, value, __fmul_rn(sum, shrink_)); }

  /// Takes in the sink, and writes any log-sum-exp if that is `wanted`. Gives what makes results of the sums.
  template <class T>
  WOOTZ_DEVICE float finish(const AttentionParams<T>& p, Head at, bool wanted) {
    shrink_ = 1;
    if (p.sinks) admit(__fmul_rn(p.sinks[at.head], kLog2E));
    if (p.lse && wanted) p.lse.row(at.head)[at.token] = __fmul_rn(__fadd_rn(largest, __log2f(total)), kLn2);
    return total == 0 ? 0 : __fdividef(shrink_, total);
  }

 private:
  float shrink_, weight_;
};

}  // namespace wootz
