// What happens to the sums of a pair of rows on their way out. The CPU and the CUDA kernels share it.
#pragma once

#include "core/view.h"
#include "ops/activation/functions.h"
#include "ops/linear/nvfp4_layout.h"

namespace wootz {

/// In steps, so that a kernel can take all but the last before its main loop.
template <class T>
struct Epilogue {
  struct Pair {
    T side[2];
  };

  /// The columns of the output that a pair's sides go to, or -1.
  struct Columns {
    int side[2];
  };

  WeightSpec spec;
  View<char> out;  ///< Its stride counts bytes.
  View<const T> residual;
  const T* bias;
  bool wide;  ///< Whether the output is float32.
  bool activate;

  explicit Epilogue(const LinearArgs& args)
      : spec(args.spec),
        out(args.out),
        residual(args.residual),
        bias(data_of<const T>(args.bias)),
        wide(args.out.dtype == DType::float32),
        activate(args.activation != Activation::none) {
    out.strides[0] *= size_of(args.out.dtype);
  }

  WOOTZ_INLINE Columns rows_of(int64_t pair) const {
    auto valid = [&](int64_t row) { return row < spec.n ? static_cast<int>(row) : -1; };
    return {valid(row_of(spec, pair, 0)), valid(row_of(spec, pair, 1))};
  }

  WOOTZ_INLINE Columns columns_of(int64_t pair) const {
    const Columns rows = rows_of(pair);
    return {rows.side[0], activate ? -1 : rows.side[1]};
  }

  WOOTZ_INLINE Pair load_bias(int64_t pair) const { return bias ? load(bias, rows_of(pair)) : Pair{}; }

  WOOTZ_INLINE Pair load_residual(int64_t token, Columns columns) const {
    return residual ? load(residual.row(token), columns) : Pair{};
  }

  WOOTZ_INLINE void store(char* row, Columns columns, float first, float second, Pair biases, Pair residuals) const {
    float values[2] = {first + float(biases.side[0]), second + float(biases.side[1])};
    if (activate) values[0] = silu(values[0]) * values[1];
    for (int side = 0; side < 2; ++side) {
      const float value = values[side] + float(residuals.side[side]);
      const int column = columns.side[side];
      if (column >= 0 && wide) reinterpret_cast<float*>(row)[column] = value;
      if (column >= 0 && !wide) reinterpret_cast<T*>(row)[column] = T(value);
    }
  }

 private:
  WOOTZ_INLINE static Pair load(const T* vector, Columns at) {
    return {at.side[0] < 0 ? T{} : vector[at.side[0]], at.side[1] < 0 ? T{} : vector[at.side[1]]};
  }
};

}  // namespace wootz
