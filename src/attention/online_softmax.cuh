// The online softmax of a warp's 16 rows, to base 2. Scores and accumulators lie as tensor cores leave them: lane
// 4g + t has value 4j + 2h + e at row g + 8h and column 8j + 2t + e.
#pragma once

#include "core/paging.h"
#include "device/mma.cuh"
#include "device/reduce.cuh"

namespace wootz {

inline constexpr int kWarpRows = 16;

WOOTZ_DEVICE int lane_row(int warp_row, int half) { return warp_row + 8 * half + lane_index() / 4; }

/// A number for each of a lane's two rows.
struct alignas(8) RowFactors {
  float of[2];

  template <int kCount>
  WOOTZ_DEVICE void apply(float (&acc)[kCount]) const {
    if (__all_sync(~0U, of[0] == 1 && of[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) acc[i] *= of[i / 2 % 2];
  }
};

class OnlineSoftmax {
 public:
  /// Of the keys from `first_key` on, leaves each of a lane's two rows those that are `visible(half)`.
  template <int kCount, class Visible>
  WOOTZ_DEVICE static void hide(float (&scores)[kCount], int first_key, Visible visible) {
    first_key += lane_index() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Range keys = visible(half), own{keys.begin - first_key, keys.end - first_key};
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        float& score = scores[i / 2 * 4 + 2 * half + i % 2];
        score = own.contains(i / 2 * 8 + i % 2) ? score : -INFINITY;
      }
    }
  }

  /// Takes in a step's scores, which have still to be multiplied by a positive `scale`. If the accumulators must be
  /// multiplied by something, calls `shrink(factors)`.
  template <int kCount, class Shrink>
  WOOTZ_DEVICE void admit(const float (&scores)[kCount], float scale, Shrink shrink) {
    float most[8];
#pragma unroll
    for (int i = 0; i < kCount; ++i) most[i % 8] = i < 8 ? scores[i] : fmaxf(most[i % 8], scores[i]);
    for (int i : {0, 2}) most[i] = fmaxf(fmaxf(most[i], most[i + 1]), fmaxf(most[i + 4], most[i + 5])) * scale;
    if (!__any_sync(~0U, exceeds(0, most[0]) || exceeds(1, most[2]))) return;
    for (int distance : {2, 1}) {
      const float others[2] = {__shfl_xor_sync(~0U, most[0], distance), __shfl_xor_sync(~0U, most[2], distance)};
      most[0] = fmaxf(most[0], others[0]), most[2] = fmaxf(most[2], others[1]);
    }
    shrink(RowFactors{raise(0, most[0]), raise(1, most[2])});
  }

  /// Turns those scores into probabilities.
  template <int kCount>
  WOOTZ_DEVICE void exponentiate(float (&scores)[kCount], float scale) {
    const float shifts[2] = {shift(0), shift(1)};
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      row_sums_[i / 2 % 2] += scores[i] = fast_exp2(scores[i] * scale - shifts[i / 2 % 2]);
  }

  /// Ends a split, and begins the next. Returns what makes its values of the accumulators, times `scale`.
  WOOTZ_DEVICE RowFactors end_split(float (&lses)[2], float scale) {
    RowFactors factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float row_sum = warp_reduce<4>(row_sums_[half], Sum{});
      lses[half] = __fadd_rn(reference_[half], __log2f(row_sum));
      factors.of[half] = row_sum == 0 ? 0 : __fdividef(scale, row_sum);
      reference_[half] = -INFINITY, row_sums_[half] = 0;
    }
    return factors;
  }

 protected:
  /// Probabilities may grow to 2^8 before the reference follows them, so after the first steps it rarely moves.
  WOOTZ_DEVICE bool exceeds(int half, float score) const { return score > reference_[half] + 8; }

  /// Takes in a score, and returns what earlier probabilities must be multiplied by.
  WOOTZ_DEVICE float raise(int half, float score) {
    const float before = reference_[half];
    reference_[half] = exceeds(half, score) ? score : before;
    const float shrink = before == -INFINITY ? 1 : fast_exp2(before - reference_[half]);
    row_sums_[half] *= shrink;
    return shrink;
  }

  WOOTZ_DEVICE float shift(int half) const { return reference_[half] == -INFINITY ? 0 : reference_[half]; }

  float reference_[2] = {-INFINITY, -INFINITY};  ///< The score whose probability is 1.
  float row_sums_[2] = {};
};

/// The probabilities of 16 keys, as an A operand.
template <class T>
WOOTZ_DEVICE uint4 probs_operand(const float* w) {
  return {make_pair<T>(w[0], w[1]), make_pair<T>(w[2], w[3]), make_pair<T>(w[4], w[5]), make_pair<T>(w[6], w[7])};
}

}  // namespace wootz
