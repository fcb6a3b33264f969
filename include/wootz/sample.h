#pragma once

#include "wootz/context.h"

namespace wootz {

/// A setting for each row from `rows` if that is given, or else `all`.
template <class T>
struct PerRow {
  T all = 0;
  Tensor rows;  ///< Optional [rows]: float32 for a real number, int32 or int64 for a whole one.
};

struct SampleArgs {
  size_t size = sizeof(SampleArgs);
  Tensor out;                      ///< [rows] int64.
  Tensor logits;                   ///< [rows, vocabulary]: float32, float16 or bfloat16. NaN counts as -inf.
  PerRow<double> temperature;      ///< 0 takes the largest logit, and of equals the first.
  PerRow<int64_t> top_k;           ///< Keeps the k likeliest tokens and their equals. 0 keeps all; 1 is greedy.
  PerRow<double> top_p = {1, {}};  ///< Of those, keeps the fewest that hold this share, and their equals.
  PerRow<int64_t> seeds;           ///< One seed for all rows gives row r the seed `all + r`.
  PerRow<int64_t> offsets;         ///< Which of its seed's random numbers a row uses.
};

/// Draws one token for each row. It depends on that row's logits and settings alone.
WOOTZ_API void sample(Context& context, const SampleArgs& args);

}  // namespace wootz
