#pragma once

#include "ops/linear/epilogue.h"

namespace wootz::blackwell {

/// From bare sums to results. An item is a pair of rows for a few tokens, which share its scales and bias.
struct FinishJob {
  static constexpr int kTokens = 8;

  Epilogue epilogue;
  View<const float> sums;
  int64_t tokens, pairs;

  FinishJob(const LinearArgs& args, const Tensor& sums)
      : epilogue(args), sums(sums), tokens(sums.shape[0]), pairs(args.spec.n / 2) {}

  int64_t items() const { return ceil_div(tokens, kTokens) * pairs; }

  WOOTZ_INLINE void operator()(int64_t item) const {
    const int64_t pair = item % pairs, first = item / pairs * kTokens;
    const auto rows = epilogue.rows_of(pair), columns = epilogue.columns_of(pair);
    const auto scales = epilogue.load_row_scales(pair);
    const auto biases = epilogue.load_bias(pair);
    const float out_scale = epilogue.load_out_scale();

    // All loads come first, because the compiler cannot move one above a store.
    float scaled[kTokens][2];
    Epilogue::Raw residuals[kTokens];
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const int64_t token = clamp<int64_t>(first + i, 0, tokens - 1);
      const float own = epilogue.load_token_scale(token);
      for (int side = 0; side < 2; ++side)
        scaled[i][side] = sums.row(token)[rows.side[side]] * (scales.side[side] * own);
      residuals[i] = epilogue.load_residual(token, columns);
    }
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      if (first + i >= tokens) break;
      epilogue.store(epilogue.out.row(first + i), columns, scaled[i][0], scaled[i][1], biases, residuals[i], out_scale);
    }
  }
};

}  // namespace wootz::blackwell
