// The online softmax of a warp's 16 rows. Scores lie as sums do (see results.cuh).
#pragma once

#include "device/reduce.cuh"
#include "ops/attention/results.cuh"

namespace wootz {

/// Without kMayCap there is no soft cap, and scores are scaled at once, which saves registers.
template <class T, bool kMayCap = true>
class Softmax {
 public:
  WOOTZ_DEVICE Softmax(const AttentionParams<T>& params, const Piece& piece, int warp_row)
      : p(params), piece_(piece), warp_row_(warp_row), unmasked_(piece.unmasked), scale_(p.scale * piece.k_scale) {}

  /// Takes in a step's scores. If the sums so far must be multiplied by something, calls `shrink(factors)`.
  template <int kCount, class Shrink>
  WOOTZ_DEVICE void admit(float (&scores)[kCount], int first_key, Shrink shrink) {
    if constexpr (!kMayCap) scale_now(scores);
    const bool masked = first_key < unmasked_.begin || first_key + 2 * kCount > unmasked_.end;
    if (__any_sync(~0U, masked || (kMayCap && !scales_late()))) [[unlikely]] {
      if (kMayCap && __any_sync(~0U, !scales_late())) scale_now(scores);
      if (__any_sync(~0U, masked)) mask(scores, first_key);
    }

    float most[8];
#pragma unroll
    for (int i = 0; i < kCount; ++i) most[i % 8] = i < 8 ? scores[i] : fmaxf(most[i % 8], scores[i]);
    for (int i : {0, 2}) most[i] = fmaxf(fmaxf(most[i], most[i + 1]), fmaxf(most[i + 4], most[i + 5])) * late_scale();
    if (!__any_sync(~0U, exceeds(0, most[0]) || exceeds(1, most[2]))) return;
    for (int distance : {2, 1}) {
      const float others[2] = {__shfl_xor_sync(~0U, most[0], distance), __shfl_xor_sync(~0U, most[2], distance)};
      most[0] = fmaxf(most[0], others[0]), most[2] = fmaxf(most[2], others[1]);
    }
    shrink(RowFactors{raise(0, most[0]), raise(1, most[2])});
  }

  /// Turns those scores into weights.
  template <int kCount>
  WOOTZ_DEVICE void weigh(float (&scores)[kCount]) {
    const float scale = late_scale(), shifts[2] = {shift(0), shift(1)};
#pragma unroll
    for (int i = 0; i < kCount; ++i) totals_[i / 2 % 2] += scores[i] = fast_exp2(scores[i] * scale - shifts[i / 2 % 2]);
  }

  /// Writes the log-sum-exp, if this warp `reports` it. Returns what makes results of the sums.
  WOOTZ_DEVICE RowFactors finish(bool reports = true) {
    RowFactors factors = {1, 1};
    auto head_of = [&](int half) {
      return Head(piece_, p.schedule.group, min(lane_row(warp_row_, half), piece_.rows - 1));
    };
    for (float& total : totals_) total = warp_reduce<4>(total, Sum{});
    if (p.sinks && uniform(piece_.index) == 0) [[unlikely]] {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float sink = p.sinks[head_of(half).head] * kLog2E;
        factors.of[half] = raise(half, sink);
        totals_[half] += fast_exp2(sink - shift(half));
      }
    }

    auto report = [&](auto place_of, float unit) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float log_sum = (reference_[half] + __log2f(totals_[half])) * unit;
        store_if(reports & (lane_row(warp_row_, half) < piece_.rows) & (lane_index() % 4 == 0), place_of(half),
                 log_sum);
      }
    };
    if (uniform(piece_.count) > 1) {
      report([&](int half) { return p.schedule.partials.log_sum(piece_.slot(), lane_row(warp_row_, half)); }, 1);
    } else if (p.lse) {
      report([&](int half) { return p.lse.row(head_of(half).head) + head_of(half).token; }, kLn2);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factors.of[half] *= totals_[half] == 0 ? 0 : __fdividef(piece_.v_scale * p.widened, totals_[half]);
    }
    return factors;
  }

  /// Ends a run, and begins the next. Returns what makes its values of the sums.
  WOOTZ_DEVICE RowFactors end_run(float (&log_sums)[2]) {
    RowFactors factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = warp_reduce<4>(totals_[half], Sum{});
      log_sums[half] = __fadd_rn(reference_[half], __log2f(total));
      factors.of[half] = total == 0 ? 0 : __fdividef(piece_.v_scale * p.widened, total);
      reference_[half] = -INFINITY, totals_[half] = 0;
    }
    return factors;
  }

 private:
  /// A positive scale keeps the order of scores, so it can wait for the exponent's multiply-add.
  WOOTZ_DEVICE bool scales_late() const { return kMayCap && p.softcap == 0 && scale_ > 0; }
  WOOTZ_DEVICE float late_scale() const { return scales_late() ? scale_ : 1; }

  /// Weights may grow to 2^8 before the reference follows them, so after the first steps it rarely moves.
  WOOTZ_DEVICE bool exceeds(int half, float score) const { return score > reference_[half] + 8; }

  /// Takes in a score, and returns what earlier weights must be multiplied by.
  WOOTZ_DEVICE float raise(int half, float score) {
    const float before = reference_[half];
    reference_[half] = exceeds(half, score) ? score : before;
    const float shrink = before == -INFINITY ? 1 : fast_exp2(before - reference_[half]);
    totals_[half] *= shrink;
    return shrink;
  }

  WOOTZ_DEVICE float shift(int half) const { return reference_[half] == -INFINITY ? 0 : reference_[half]; }

  template <int kCount>
  WOOTZ_DEVICE void scale_now(float (&scores)[kCount]) const {
    const float cap = p.softcap, inner = __fdividef(scale_, cap);
    if (kMayCap && cap > 0) {
#pragma unroll
      for (float& score : scores) score = cap * tanhf(score * inner);
    } else {
#pragma unroll
      for (float& score : scores) score *= scale_;
    }
  }

  template <int kCount>
  WOOTZ_DEVICE void mask(float (&scores)[kCount], int first_key) const {
    first_key += lane_index() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Range visible = piece_.visible(p.batch, p.schedule.group, lane_row(warp_row_, half));
      const Range own{visible.begin - first_key, visible.end - first_key};
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        float& score = scores[i / 2 * 4 + 2 * half + i % 2];
        score = own.contains(i / 2 * 8 + i % 2) ? score : -INFINITY;
      }
    }
  }

  const AttentionParams<T>& p;
  const Piece& piece_;
  const int warp_row_;
  const Range unmasked_;
  const float scale_;                            ///< To base 2, like all that follows.
  float reference_[2] = {-INFINITY, -INFINITY};  ///< The score whose weight is 1.
  float totals_[2] = {};
};

/// The weights of 16 keys, as the A operand of a product.
template <class T>
WOOTZ_DEVICE uint4 weights_operand(const float* w) {
  return {make_pair<T>(w[0], w[1]), make_pair<T>(w[2], w[3]), make_pair<T>(w[4], w[5]), make_pair<T>(w[6], w[7])};
}

}  // namespace wootz
