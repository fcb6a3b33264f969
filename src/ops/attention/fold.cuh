// A warp's 16 rows on their way through runs of keys (see runs.h).
#pragma once

#include "ops/attention/blend.cuh"
#include "ops/attention/softmax.cuh"

namespace wootz {

template <class T, int kCount>
class Fold {
 public:
  WOOTZ_DEVICE Fold(const AttentionParams<T>& params, const Piece& piece)
      : p(params), piece_(piece), run_(p.schedule.runs.of(piece.keys.begin)) {}

  /// After the softmax of a step whose keys `end` there. True if that ends a run, whose sums must then be taken.
  WOOTZ_DEVICE bool closes(Softmax<T>& softmax, int end) {
    if (uniform(end < min(p.schedule.runs.first_key(run_ + 1), piece_.keys.end))) return false;
    close(softmax);
    return true;
  }

  WOOTZ_DEVICE void close(Softmax<T>& softmax) {
    ++run_;
    float log_sums[2];
    factors_ = softmax.end_run(log_sums);
    for (int half = 0; half < 2; ++half) blends_[half].admit(log_sums[half]);
  }

  /// The piece's steps after the present run.
  WOOTZ_DEVICE int steps_after_run() const { return steps_from(run_ + 1); }

  /// The steps of the piece's last so many runs.
  WOOTZ_DEVICE int steps_of_last(int runs) const {
    return runs == 0 ? 0 : steps_from(p.schedule.runs.of(piece_.keys.end - 1) + 1 - runs);
  }

  /// Leaves zeros.
  WOOTZ_DEVICE void take(float (&sums)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      blends_[i / 2 % 2].add(sums_[i], __fmul_rn(sums[i], factors_.of[i / 2 % 2]));
      sums[i] = 0;
    }
  }

  /// As `store_rows`, and then begins the next slot. One warp of those that share the rows `reports` on them.
  template <bool kInterleaved = false>
  WOOTZ_DEVICE void store(int warp_row, int first_column = 0, bool reports = true, const float* out_scale = nullptr) {
    RowFactors factors = {1, 1};
    Part part = piece_;
    part.index += stored_++;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row(warp_row, half);
      const bool wanted = reports & (row < piece_.rows) & (lane_index() % 4 == 0);
      if (uniform(piece_.count) > 1) {
        store_if(wanted, p.schedule.partials.log_sum(part.slot(), row), blends_[half].largest);
        store_if(wanted, p.schedule.partials.total(part.slot(), row), blends_[half].total);
      } else {
        factors.of[half] = blends_[half].finish(p, Head(piece_, p.schedule.group, min(row, piece_.rows - 1)), wanted);
      }
    }
    store_rows<kInterleaved>(p, part, warp_row, first_column, sums_, factors, out_scale);
    for (RunBlend& blend : blends_) blend = {};
    for (float& sum : sums_) sum = 0;
  }

 private:
  WOOTZ_DEVICE int steps_from(int run) const {
    return uniform(ceil_div(max(piece_.keys.end - p.schedule.runs.first_key(run), 0), kRunStepKeys));
  }

  const AttentionParams<T>& p;
  const Piece& piece_;
  int run_, stored_ = 0;
  RowFactors factors_;  ///< Of the run that has ended.
  RunBlend blends_[2];
  float sums_[kCount] = {};
};

}  // namespace wootz
