// A warp's softmax with all the options of a work tile, and its epilogue.
#pragma once

#include "attention/online_softmax.cuh"
#include "attention/params.cuh"
#include "device/copy.cuh"
#include "device/mma.cuh"
#include "device/reduce.cuh"

namespace wootz {

/// Writes from `first_column` on, to the output or to the work tile's slot. If kInterleaved, of each 16 columns the
/// even ones come first, so a lane has four neighbours. Only with an `out_scale` may the output be FP8.
template <bool kInterleaved = false, class T, int kCount>
WOOTZ_DEVICE void store_rows(const AttentionParams<T>& p, const KvSplit& split, int warp_row, int first_column,
                             const float (&acc)[kCount], RowFactors factors, const float* out_scale = nullptr) {
  const int lane = lane_index(), rows = uniform(split.rows);
  const bool is_split = uniform(split.count) > 1;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (warp_row + 8 * half >= rows) return;
    const int row = lane_row(warp_row, half), columns = row < rows ? p.out.width - first_column : 0;
    auto four_at = [&](int column) {
      auto own = [&](int i) { return acc[column / 2 + 2 * half + i] * factors.of[half]; };
      return kInterleaved ? float4{own(0), own(4), own(1), own(5)} : float4{own(0), own(1), own(4), own(5)};
    };

    if (is_split) {
      auto* to = reinterpret_cast<float4*>(p.schedule.partials.four(split.slot(), row, first_column / 4 + lane % 4));
#pragma unroll
      for (int column = 0; column < 2 * kCount; column += 16)
        store_if(column < columns, to + column / 4, four_at(column));
      continue;
    }

    const Head at(split, p.schedule.group, row);
    const int own_column = kInterleaved ? lane % 4 * 4 : lane % 2 * 8 + (lane & 2) * 2;
    T* to = p.out.rows.row(at.token, at.head) + first_column + own_column;
    auto for_each_four = [&](auto store) {
#pragma unroll
      for (int column = 0; column < 2 * kCount; column += 16) {
        const float4 four = four_at(column);
        uint2 pairs = {make_pair<T>(four.x, four.y), make_pair<T>(four.z, four.w)};
        if constexpr (!kInterleaved) {
          // Neighbours trade, so that four lanes fill a sector.
          const uint32_t other = __shfl_xor_sync(~0U, lane % 2 ? pairs.x : pairs.y, 1);
          pairs = lane % 2 ? uint2{other, pairs.y} : uint2{pairs.x, other};
        }
        store(column < columns - own_column, to + column, pairs);
      }
    };
    if (out_scale && p.out.scale) [[unlikely]] {
      const float inverse = 1 / *out_scale;
      for_each_four([&](bool wanted, T* place, uint2 pairs) {
        store_if(wanted, reinterpret_cast<uint32_t*>(p.out.code_of(place)),
                 p.out.codes(pairs.x, inverse) | p.out.codes(pairs.y, inverse) << 16);
      });
    } else {
      for_each_four(
          [](bool wanted, T* place, uint2 pairs) { store_if(wanted, reinterpret_cast<uint2*>(place), pairs); });
    }
  }
}

/// Without kMayTransform there is no `ScoreTransform`, and scores are scaled at once, which saves registers.
template <class T, bool kMayTransform = true>
class Softmax : OnlineSoftmax {
 public:
  WOOTZ_DEVICE Softmax(const AttentionParams<T>& params, const WorkTile& work, int warp_row)
      : p(params), work_(work), warp_row_(warp_row), unmasked_(work.unmasked), scale_(p.scale * work.k_scale) {}

  /// Takes in a step's scores. If the accumulators must be multiplied by something, calls `shrink(factors)`.
  template <int kCount, class Shrink>
  WOOTZ_DEVICE void admit(float (&scores)[kCount], int first_key, Shrink shrink) {
    if constexpr (!kMayTransform) scale_now(scores);
    const bool masked = first_key < unmasked_.begin || first_key + 2 * kCount > unmasked_.end;
    if (__any_sync(~0U, masked || (kMayTransform && !scales_late()))) [[unlikely]] {
      if (kMayTransform && __any_sync(~0U, !scales_late())) scale_now(scores);
      if (__any_sync(~0U, masked)) mask(scores, first_key);
    }
    OnlineSoftmax::admit(scores, late_scale(), shrink);
  }

  /// Turns those scores into probabilities.
  template <int kCount>
  WOOTZ_DEVICE void exponentiate(float (&scores)[kCount]) {
    OnlineSoftmax::exponentiate(scores, late_scale());
  }

  /// Writes the LSE, if this warp `reports` it. Returns what makes results of the accumulators.
  WOOTZ_DEVICE RowFactors finish(bool reports = true) {
    RowFactors factors = {1, 1};
    auto head_of = [&](int half) {
      return Head(work_, p.schedule.group, min(lane_row(warp_row_, half), work_.rows - 1));
    };
    for (float& row_sum : row_sums_) row_sum = warp_reduce<4>(row_sum, Sum{});
    if (p.sinks && uniform(work_.index) == 0) [[unlikely]] {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float sink = p.sinks[head_of(half).head] * kLog2E;
        factors.of[half] = raise(half, sink);
        row_sums_[half] += fast_exp2(sink - shift(half));
      }
    }

    auto report = [&](auto place_of, float unit) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float lse = (reference_[half] + __log2f(row_sums_[half])) * unit;
        store_if(reports & (lane_row(warp_row_, half) < work_.rows) & (lane_index() % 4 == 0), place_of(half), lse);
      }
    };
    if (uniform(work_.count) > 1) {
      report([&](int half) { return p.schedule.partials.lse(work_.slot(), lane_row(warp_row_, half)); }, 1);
    } else if (p.lse) {
      report([&](int half) { return p.lse.row(head_of(half).head) + head_of(half).token; }, kLn2);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factors.of[half] *= row_sums_[half] == 0 ? 0 : __fdividef(work_.v_scale * p.upcast_scale, row_sums_[half]);
    }
    return factors;
  }

  /// Ends a fixed split, and begins the next. Returns what makes its values of the accumulators.
  WOOTZ_DEVICE RowFactors end_split(float (&lses)[2]) {
    return OnlineSoftmax::end_split(lses, work_.v_scale * p.upcast_scale);
  }

 private:
  /// A positive scale keeps the order of scores, so it can wait for the exponent's multiply-add.
  WOOTZ_DEVICE bool scales_late() const { return kMayTransform && p.transform.is_identity() && scale_ > 0; }
  WOOTZ_DEVICE float late_scale() const { return scales_late() ? scale_ : 1; }

  template <int kCount>
  WOOTZ_DEVICE void scale_now(float (&scores)[kCount]) const {
    if constexpr (kMayTransform) {
      p.transform.apply(scores, scale_);
    } else {
#pragma unroll
      for (float& score : scores) score *= scale_;
    }
  }

  template <int kCount>
  WOOTZ_DEVICE void mask(float (&scores)[kCount], int first_key) const {
    hide(scores, first_key,
         [&](int half) { return work_.visible(p.batch, p.schedule.group, lane_row(warp_row_, half)); });
  }

  const AttentionParams<T>& p;
  const WorkTile& work_;
  const int warp_row_;
  const Range unmasked_;
  const float scale_;  ///< To base 2.
};

// The arithmetic that combines fixed splits. Every operation is spelled out, so that all kernels get the same bits.

/// A row's splits so far. Its accumulators are the caller's.
class FixedCombiner {
 public:
  float largest = -INFINITY;  ///< The LSE whose weight is 1.
  float row_sum = 0;

  /// What the accumulators and a split's values are multiplied by.
  struct Factors {
    float shrink, weight;

    Factors() = default;
    WOOTZ_DEVICE Factors(float largest, float lse) {
      const float next = fmaxf(largest, lse), shift = next == -INFINITY ? 0 : next;
      shrink = fast_exp2(__fsub_rn(largest, shift)), weight = fast_exp2(__fsub_rn(lse, shift));
    }
  };

  /// Takes in a split, whose row sum is 1.
  WOOTZ_DEVICE void admit(float lse) {
    admit(Factors(largest, lse), 1);
    largest = fmaxf(largest, lse);
  }

  /// Likewise, or before any other, what another combiner holds. The caller sees to `largest`.
  WOOTZ_DEVICE void admit(Factors factors, float own_row_sum) { factors_ = factors, add(row_sum, own_row_sum); }

  /// One of that split's values.
  WOOTZ_DEVICE void add(float& sum, float value) const {
    sum = fmaf(factors_.weight, value, __fmul_rn(sum, factors_.shrink));
  }

  /// Takes in the sink, and writes any LSE if that is `wanted`. Gives what makes results of the accumulators.
  template <class T>
  WOOTZ_DEVICE float finish(const AttentionParams<T>& p, Head at, bool wanted) {
    factors_.shrink = 1;
    if (p.sinks) admit(__fmul_rn(p.sinks[at.head], kLog2E));
    if (p.lse && wanted) p.lse.row(at.head)[at.token] = __fmul_rn(__fadd_rn(largest, __log2f(row_sum)), kLn2);
    return row_sum == 0 ? 0 : __fdividef(factors_.shrink, row_sum);
  }

 private:
  Factors factors_;
};

// A warp's 16 rows on their way through fixed splits.

template <class T, int kCount>
class FixedAccumulator {
 public:
  WOOTZ_DEVICE FixedAccumulator(const AttentionParams<T>& params, const WorkTile& work)
      : p(params), work_(work), split_(p.schedule.fixed_splits.of(work.keys.begin)) {}

  /// After the softmax of a step whose keys `end` there. True if that ends a split, whose accumulators must then be
  /// taken.
  WOOTZ_DEVICE bool closes(Softmax<T>& softmax, int end) {
    if (uniform(end < min(p.schedule.fixed_splits.first_key(split_ + 1), work_.keys.end))) return false;
    close(softmax);
    return true;
  }

  WOOTZ_DEVICE void close(Softmax<T>& softmax) {
    ++split_;
    float lses[2];
    factors_ = softmax.end_split(lses);
    for (int half = 0; half < 2; ++half) combiners_[half].admit(lses[half]);
  }

  /// The work tile's steps after the present split.
  WOOTZ_DEVICE int steps_after_split() const { return steps_from(split_ + 1); }

  /// The steps of the work tile's last so many splits.
  WOOTZ_DEVICE int steps_of_last(int fixed_splits) const {
    return fixed_splits == 0 ? 0 : steps_from(p.schedule.fixed_splits.of(work_.keys.end - 1) + 1 - fixed_splits);
  }

  /// Leaves zeros.
  WOOTZ_DEVICE void take(float (&acc)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      combiners_[i / 2 % 2].add(acc_[i], __fmul_rn(acc[i], factors_.of[i / 2 % 2]));
      acc[i] = 0;
    }
  }

  /// As `store_rows`, and then begins the next slot. One warp of those that share the rows `reports` on them.
  template <bool kInterleaved = false>
  WOOTZ_DEVICE void store(int warp_row, int first_column = 0, bool reports = true, const float* out_scale = nullptr) {
    RowFactors factors = {1, 1};
    KvSplit split = work_;
    split.index += stored_++;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row(warp_row, half);
      const bool wanted = reports & (row < work_.rows) & (lane_index() % 4 == 0);
      if (uniform(work_.count) > 1) {
        store_if(wanted, p.schedule.partials.lse(split.slot(), row), combiners_[half].largest);
        store_if(wanted, p.schedule.partials.row_sum(split.slot(), row), combiners_[half].row_sum);
      } else {
        factors.of[half] = combiners_[half].finish(p, Head(work_, p.schedule.group, min(row, work_.rows - 1)), wanted);
      }
    }
    store_rows<kInterleaved>(p, split, warp_row, first_column, acc_, factors, out_scale);
    for (FixedCombiner& combiner : combiners_) combiner = {};
    for (float& sum : acc_) sum = 0;
  }

 private:
  WOOTZ_DEVICE int steps_from(int split) const {
    return uniform(ceil_div(max(work_.keys.end - p.schedule.fixed_splits.first_key(split), 0), kFixedStepKeys));
  }

  const AttentionParams<T>& p;
  const WorkTile& work_;
  int split_, stored_ = 0;
  RowFactors factors_;  ///< Of the split that has ended.
  FixedCombiner combiners_[2];
  float acc_[kCount] = {};
};

}  // namespace wootz
