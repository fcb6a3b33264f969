// The online softmax of a warp's 16 rows, and how their results leave. Scores and sums lie as tensor cores leave them:
// lane 4g + t has value 4j + 2h + e at row g + 8h and column 8j + 2t + e.
#pragma once

#include "ops/attention/walk.cuh"

namespace wootz {

inline constexpr int kWarpRows = 16;

/// A number for each of a lane's two rows.
struct RowFactors {
  float of[2];

  template <int kCount>
  WOOTZ_DEVICE void apply(float (&sums)[kCount]) const {
    if (__all_sync(~0U, of[0] == 1 && of[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= of[i / 2 % 2];
  }
};

WOOTZ_DEVICE int lane_row(int warp_row, int half) { return warp_row + 8 * half + lane_index() / 4; }

/// Without kMayCap there is no soft cap, and scores are scaled at once, which saves registers.
template <class T, bool kMayCap = true>
class Softmax {
 public:
  WOOTZ_DEVICE Softmax(const AttentionParams<T>& params, const Piece& piece, int warp_row)
      : p(params),
        piece_(piece),
        warp_row_(warp_row),
        unmasked_{piece.visible(p, warp_row + kWarpRows - 1).begin, piece.visible(p, warp_row).end},
        scale_(p.scale * piece.k_scale * kLog2E) {}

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
    const Schedule& s = p.schedule;
    RowFactors factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row(warp_row_, half);
      const Head at(piece_, s.group, min(row, piece_.rows - 1));
      float shrink = 1;
      totals_[half] = warp_reduce<4>(totals_[half], Sum{});
      if (p.sinks && piece_.index == 0) {
        const float sink = p.sinks[at.head] * kLog2E, shift = raise(half, sink, shrink);
        totals_[half] += fast_exp2(sink - shift);
      }
      factors.of[half] = totals_[half] == 0 ? 0 : __fdividef(shrink * piece_.v_scale, totals_[half]);

      if (!reports || row >= piece_.rows || lane_index() % 4) continue;
      const float log_sum = largest_[half] + __log2f(totals_[half]);
      if (piece_.count > 1) {
        s.log_sums[int64_t{piece_.slot(piece_.index)} * s.slot_rows + row] = log_sum;
      } else if (p.lse) {
        p.lse.row(at.head)[at.token] = log_sum * kLn2;
      }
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
    const float cap = p.softcap * kLog2E, inner = __fdividef(scale_, cap);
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
      const Range visible = piece_.visible(p, lane_row(warp_row_, half));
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

template <class T>
WOOTZ_DEVICE void store_results(T* to, float4 four) {
  *reinterpret_cast<uint2*>(to) = {make_pair<T>(four.x, four.y), make_pair<T>(four.z, four.w)};
}

/// Writes a warp's rows from `first_column` on, to the output or to the piece's slot. If kInterleaved, of each 16
/// columns the even ones come first.
template <bool kInterleaved = false, class T, int kCount>
WOOTZ_DEVICE void store_rows(const AttentionParams<T>& p, const Piece& piece, int warp_row, int first_column,
                             const float (&sums)[kCount], RowFactors factors) {
  const Schedule& s = p.schedule;
  const bool odd = lane_index() % 2;
  first_column += kInterleaved ? lane_index() % 4 * 4 : odd * 8 + (lane_index() & 2) * 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (warp_row + 8 * half >= piece.rows) return;
    const int row = lane_row(warp_row, half), columns = row < piece.rows ? p.value_dim - first_column : 0;
    auto store_fours = [&](auto store) {
#pragma unroll
      for (int column = 0; column < 2 * kCount; column += 16) {
        auto own = [&](int i) { return sums[column / 2 + 2 * half + i] * factors.of[half]; };
        float4 four = {own(0), own(4), own(1), own(5)};
        if constexpr (!kInterleaved) {
          // Neighbours trade, so that four lanes fill a sector.
          const float first = __shfl_xor_sync(~0U, odd ? four.x : four.y, 1);
          const float second = __shfl_xor_sync(~0U, odd ? four.z : four.w, 1);
          four = odd ? float4{first, second, four.y, four.w} : float4{four.x, four.z, first, second};
        }
        if (column < columns) store(column, four);
      }
    };
    if (piece.count > 1) {
      float* to = s.partials + (int64_t{piece.slot(piece.index)} * s.slot_rows + row) * p.value_dim + first_column;
      store_fours([&](int column, float4 four) { *reinterpret_cast<float4*>(to + column) = four; });
    } else {
      const Head at(piece, s.group, row);
      T* to = p.out.row(at.token, at.head) + first_column;
      store_fours([&](int column, float4 four) { store_results(to + column, four); });
    }
  }
}

}  // namespace wootz
