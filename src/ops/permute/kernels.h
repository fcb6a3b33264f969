#pragma once

#include "core/view.h"
#include "wootz/permute.h"

namespace wootz {

void cuda_permute_columns(Context& context, const PermuteColumnsArgs& args);

/// An item is a column of a few rows, so that neighbouring items write neighbouring values.
template <class T>
struct PermuteJob {
  static constexpr int kRows = 8;

  View<T> out;
  View<const T> x;
  Indices columns;
  int64_t tokens, width, x_width;

  explicit PermuteJob(const PermuteColumnsArgs& args)
      : out(args.out),
        x(args.x),
        columns(args.columns),
        tokens(args.x.shape[0]),
        width(args.out.shape[1]),
        x_width(args.x.shape[1]) {}

  int64_t items() const { return ceil_div(tokens, kRows) * width; }

  WOOTZ_INLINE void operator()(int64_t item) const {
    const int64_t first = item / width * kRows, to = item % width, from = columns[to];
    T values[kRows];
    for (int i = 0; i < kRows; ++i)
      values[i] = first + i < tokens && from >= 0 && from < x_width ? x.row(first + i)[from] : T{};
    for (int i = 0; i < kRows; ++i) {
      if (first + i < tokens) out.row(first + i)[to] = values[i];
    }
  }
};

}  // namespace wootz
