// The GEMM epilogue, for a pair of rows: scales, bias, activation, residual and store. The CPU and the GPU share it.
#pragma once

#include <climits>

#include "core/view.h"
#include "epilogue/activation.h"
#include "formats/format.h"
#include "formats/scales.h"

namespace wootz {

/// In steps, so that a kernel can take all but the last before its main loop. Dtypes are not template arguments: that
/// would double the kernels to save a few instructions.
struct Epilogue {
  /// Two values as they were loaded, so that nothing waits for them until they are used.
  struct Raw {
    uint32_t side[2];
  };

  struct Pair {
    float side[2];
  };

  /// The columns of the output that a pair's sides go to, or -1.
  struct Columns {
    int side[2];
  };

  WeightSpec spec;
  View<char> out;  ///< Its stride counts bytes, as does the residual's.
  View<const char> residual;
  const char* bias;
  const float *row_scales, *out_scale;
  TokenScales token_scales;
  DType out_dtype, addend_dtype;
  Gate gate;

  explicit Epilogue(const LinearArgs& args) : Epilogue(args, Gate{args.activation}) {}

  Epilogue(const LinearArgs& args, Gate gate)
      : spec(args.spec),
        out(bytes_of(args.out)),
        residual(bytes_of(args.residual)),
        bias(data_of<const char>(args.bias)),
        row_scales(info_of(args.spec).row_scales ? data_of<const float>(args.weight_scales) : nullptr),
        out_scale(data_of<const float>(args.out_scale)),
        token_scales(args.x_scales.shape[1] == 1 ? args.x_scales : Tensor{}),
        out_dtype(args.out.dtype),
        addend_dtype(args.bias ? args.bias.dtype : args.residual.dtype),
        gate(gate) {}

  WOOTZ_INLINE bool activates() const { return gate.activation != Activation::none; }

  WOOTZ_INLINE Columns rows_of(int64_t pair) const {
    auto valid = [&](int64_t row) { return row < spec.n ? static_cast<int>(row) : -1; };
    return {valid(row_of(spec, pair, 0)), valid(row_of(spec, pair, 1))};
  }

  WOOTZ_INLINE Columns columns_of(int64_t pair) const {
    const Columns rows = rows_of(pair);
    return {rows.side[0], activates() ? -1 : rows.side[1]};
  }

  /// These belong to the packed weight, so they may be loaded before the PDL wait.
  WOOTZ_INLINE Pair load_row_scales(int64_t pair, bool by_pairs = false) const {
    const Columns rows = rows_of(pair);
    auto of = [&](int side) {
      if (!row_scales || rows.side[side] < 0) return 1.0f;
      return row_scales[by_pairs ? 2 * pair + side : rows.side[side]];
    };
    return {of(0), of(1)};
  }

  WOOTZ_INLINE float load_token_scale(int64_t token) const { return token_scales ? *token_scales.at(token, 0) : 1; }

  WOOTZ_INLINE float load_out_scale() const { return out_scale ? *out_scale : 1; }

  /// In a stack, of the weight whose biases are so many bytes `further`.
  WOOTZ_INLINE Raw load_bias(int64_t pair, int64_t further = 0) const {
    return bias ? load(bias + further, rows_of(pair)) : Raw{};
  }

  WOOTZ_INLINE Raw load_residual(int64_t token, Columns columns) const {
    return residual ? load(residual.row(token), columns) : Raw{};
  }

  /// A value of the bias or the residual.
  WOOTZ_INLINE float upcast(uint32_t bits) const {
    if (addend_dtype == DType::float16) return float(bit_cast<Float16>(static_cast<uint16_t>(bits)));
    return bit_cast<float>(wide_addends() ? bits : bits << 16);
  }

  /// To and from the 16 bits of the result.
  WOOTZ_INLINE uint16_t round(float value) const {
    return out_dtype == DType::float16 ? Float16(value).bits : BFloat16(value).bits;
  }
  WOOTZ_INLINE float value_of(uint16_t bits) const {
    return out_dtype == DType::float16 ? float(bit_cast<Float16>(bits)) : float(bit_cast<BFloat16>(bits));
  }

  template <class Unit>
  WOOTZ_INLINE Unit* out_row(int64_t token) const {
    return reinterpret_cast<Unit*>(out.row(token));
  }

  /// `first` and `second` have been scaled. `scale` is the output's.
  WOOTZ_INLINE void store(char* row, Columns columns, float first, float second, Raw biases, Raw residuals,
                          float scale) const {
    float values[2] = {first + upcast(biases.side[0]), second + upcast(biases.side[1])};
    if (activates()) values[0] = gate(values[0], values[1]);
    for (int side = 0; side < 2; ++side) {
      const float value = values[side] + upcast(residuals.side[side]);
      const uint16_t narrow = round(value);
      const int column = columns.side[side];
      if (out_scale) [[unlikely]] {
        if (column >= 0) row[column] = static_cast<char>(E4M3(value * (1 / scale)).bits);
        continue;
      }
      if (column >= 0 && out_dtype == DType::float32) reinterpret_cast<float*>(row)[column] = value;
      if (column >= 0 && out_dtype != DType::float32) reinterpret_cast<uint16_t*>(row)[column] = narrow;
    }
  }

 private:
  WOOTZ_INLINE bool wide_addends() const { return !kOnDevice && addend_dtype == DType::float32; }

  WOOTZ_INLINE Raw load(const char* vector, Columns at) const {
    auto one = [&](int i) -> uint32_t {
      if (i < 0) return 0;
      return wide_addends() ? bit_cast<uint32_t>(reinterpret_cast<const float*>(vector)[i])
                            : reinterpret_cast<const uint16_t*>(vector)[i];
    };
    return {one(at.side[0]), one(at.side[1])};
  }
};

// The common forms of results, which have code of their own: with few tokens an epilogue is all latency.

/// The first three have strides that fit 32 bits.
enum class PairsBecome {
  words,   ///< Two 16-bit neighbours, as in the residual.
  halves,  ///< One 16-bit value, by way of the activation, with no residual.
  codes,   ///< Likewise, but FP8, and only of FP8 operands.
  anything,
};

inline bool makes_codes(const LinearArgs& args) {
  return args.out_scale && info_of(args.spec).promotes() && args.activation != Activation::none && !args.residual;
}

inline PairsBecome form_of_results(const LinearArgs& args) {
  auto near = [](const Tensor& matrix) { return !matrix || std::abs(row_pitch(matrix)) <= INT_MAX; };
  if (!near(args.out) || !near(args.residual)) return PairsBecome::anything;
  if (makes_codes(args)) return PairsBecome::codes;
  if (size_of(args.out.dtype) != 2) return PairsBecome::anything;
  if (args.activation != Activation::none) return args.residual ? PairsBecome::anything : PairsBecome::halves;
  const bool words = !args.spec.gated && args.spec.n % 2 == 0 && rows_aligned(4, args.out, args.residual);
  return words ? PairsBecome::words : PairsBecome::anything;
}

}  // namespace wootz
