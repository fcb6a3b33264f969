// The arithmetic that joins runs (see runs.h). Every operation is spelled out, so that all kernels get the same bits.
#pragma once

#include "ops/attention/params.cuh"

namespace wootz {

/// A row's runs so far. Its sums are the caller's.
class RunBlend {
 public:
  float largest = -INFINITY;  ///< The log-sum whose weight is 1.
  float total = 0;

  /// What the sums so far and a run's values are multiplied by.
  struct Factors {
    float shrink, weight;

    Factors() = default;
    WOOTZ_DEVICE Factors(float largest, float log_sum) {
      const float next = fmaxf(largest, log_sum), shift = next == -INFINITY ? 0 : next;
      shrink = fast_exp2(__fsub_rn(largest, shift)), weight = fast_exp2(__fsub_rn(log_sum, shift));
    }
  };

  /// Takes in a run, whose total is 1.
  WOOTZ_DEVICE void admit(float log_sum) {
    admit(Factors(largest, log_sum), 1);
    largest = fmaxf(largest, log_sum);
  }

  /// Likewise, or before any other, what another blend holds. The caller sees to `largest`.
  WOOTZ_DEVICE void admit(Factors factors, float own_total) { factors_ = factors, add(total, own_total); }

  /// One of that run's values.
  WOOTZ_DEVICE void add(float& sum, float value) const {
    sum = fmaf(factors_.weight, value, __fmul_rn(sum, factors_.shrink));
  }

  /// Takes in the sink, and writes any log-sum-exp if that is `wanted`. Gives what makes results of the sums.
  template <class T>
  WOOTZ_DEVICE float finish(const AttentionParams<T>& p, Head at, bool wanted) {
    factors_.shrink = 1;
    if (p.sinks) admit(__fmul_rn(p.sinks[at.head], kLog2E));
    if (p.lse && wanted) p.lse.row(at.head)[at.token] = __fmul_rn(__fadd_rn(largest, __log2f(total)), kLn2);
    return total == 0 ? 0 : __fdividef(factors_.shrink, total);
  }

 private:
  Factors factors_;
};

}  // namespace wootz
