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

  /// After a step whose keys `end` there. At the end of a run, takes the sums and leaves zeros.
  WOOTZ_DEVICE void advance(Softmax<T>& softmax, float (&sums)[kCount], int end) {
    if (uniform(end < min(p.schedule.runs.first_key(run_ + 1), piece_.keys.end))) return;
    ++run_;
    float log_sums[2];
    const RowFactors factors = softmax.end_run(log_sums);
    for (int half = 0; half < 2; ++half) blends_[half].admit(log_sums[half]);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      blends_[i / 2 % 2].add(sums_[i], __fmul_rn(sums[i], factors.of[i / 2 % 2]));
      sums[i] = 0;
    }
  }

  /// As `store_rows`. One warp of those that share the rows `reports` on them.
  template <bool kInterleaved>
  WOOTZ_DEVICE void store(int warp_row, int first_column, bool reports, float out_scale) {
    RowFactors factors = {1, 1};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row(warp_row, half);
      const bool wanted = reports & (row < piece_.rows) & (lane_index() % 4 == 0);
      if (uniform(piece_.count) > 1) {
        store_if(wanted, p.schedule.partials.log_sum(piece_.slot(), row), blends_[half].largest);
        store_if(wanted, p.schedule.partials.total(piece_.slot(), row), blends_[half].total);
      } else {
        factors.of[half] = blends_[half].finish(p, Head(piece_, p.schedule.group, min(row, piece_.rows - 1)), wanted);
      }
    }
    store_rows<kInterleaved>(p, piece_, warp_row, first_column, sums_, factors, &out_scale);
  }

 private:
  const AttentionParams<T>& p;
  const Piece& piece_;
  int run_;
  RunBlend blends_[2];
  float sums_[kCount] = {};
};

}  // namespace wootz
