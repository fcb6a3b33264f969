// The common forms of results, which have code of their own: with few tokens an epilogue is all latency.
#pragma once

#include <climits>

#include "core/view.h"
#include "ops/linear/geometry.h"

namespace wootz {

/// The first three have strides that fit 32 bits.
enum class PairsBecome {
  words,   ///< Two 16-bit neighbours, as in the residual.
  halves,  ///< One 16-bit value, by way of the activation, with no residual.
  codes,   ///< Likewise, but FP8, and only of FP8 operands.
  anything,
};

inline bool makes_codes(const LinearArgs& args) {
  return args.out_scale && is_fp8(args.spec) && args.activation != Activation::none && !args.residual;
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
