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
      : p(params),
        piece_(piece),
        warp_row_(warp_row),
        unmasked_{piece.visible(p.batch, p.schedule.group, warp_row + kWarpRows - 1).begin, piece.visible(p.batch, p.schedule.group, warp_row).end},
        scale_(p.scale * piece.k_scale) {}

  /// Turns scores into weights. Returns what the sums so far must be multiplied by.
  template <int kCount>
  WOOTZ_DEVICE RowFactors weigh(float (&scores)[kCount], int first_key) {
    // A positive scale keeps the order of scores, so it can wait for the exponent's multiply-add.
    float scale = scale_;
    if (!kMayCap || p.softcap > 0 || !(scale > 0)) scale_now(scores), scale = 1;
    if (first_key < unmasked_.begin || first_key + 2 * kCount > unmasked_.end) mask(scores, first_key);

    RowFactors shrink;
    float shift[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float most[2] = {scores[2 * half], scores[2 * half + 1]};
#pragma unroll
      for (int i = 2; i < kCount / 2; ++i) most[i % 2] = fmaxf(most[i % 2], scores[i / 2 * 4 + 2 * half + i % 2]);
      shift[half] = raise(half, scale * warp_reduce<4>(fmaxf(most[0], most[1]), Max{}), shrink.of[half]);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) totals_[i / 2 % 2] += scores[i] = fast_exp2(scores[i] * scale - shift[i / 2 % 2]);
    return shrink;
  }

  /// Writes the log-sum-exp, if this warp `reports` it. Returns what makes results of the sums.
  WOOTZ_DEVICE RowFactors finish(bool reports = true) {
    RowFactors factors = {1, 1};
    auto head_of = [&](int half) { return Head(piece_, p.schedule.group, min(lane_row(warp_row_, half), piece_.rows - 1)); };
    for (float& total : totals_) total = warp_reduce<4>(total, Sum{});
    if (p.sinks && piece_.index == 0) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float sink = p.sinks[head_of(half).head] * kLog2E, shift = raise(half, sink, factors.of[half]);
        totals_[half] += fast_exp2(sink - shift);
      }
    }

    auto report = [&](auto place_of, float unit) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float log_sum = (largest_[half] + __log2f(totals_[half])) * unit;
        float* place = place_of(half);
        if (reports && lane_row(warp_row_, half) < piece_.rows && lane_index() % 4 == 0) *place = log_sum;
      }
    };
    if (piece_.count > 1) {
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

 private:
  /// Takes in a new largest score, and returns what to subtract from scores.
  WOOTZ_DEVICE float raise(int half, float score, float& shrink) {
    const float before = largest_[half];
    largest_[half] = fmaxf(before, score);
    shrink = before == largest_[half] ? 1 : fast_exp2(before - largest_[half]);
    totals_[half] *= shrink;
    return largest_[half] == -INFINITY ? 0 : largest_[half];
  }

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
  const Range unmasked_;  ///< The keys that all the warp's rows see.
  const float scale_;     ///< To base 2, like all that follows.
  float largest_[2] = {-INFINITY, -INFINITY}, totals_[2] = {};
};

/// The weights of 16 keys, as the A operand of a product.
template <class T>
WOOTZ_DEVICE uint4 weights_operand(const float* w) {
  return {make_pair<T>(w[0], w[1]), make_pair<T>(w[2], w[3]), make_pair<T>(w[4], w[5]), make_pair<T>(w[6], w[7])};
}

}  // namespace wootz
