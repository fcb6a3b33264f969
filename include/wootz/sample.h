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
  Tensor out;                      ///< [rows] int64.
  Tensor logits;                   ///< [rows, vocabulary]: float32, float16 or bfloat16. NaN counts as -inf.
  PerRow<double> temperature;      ///< 0 takes the largest logit, and of equals the first.
  PerRow<int64_t> top_k;           ///< Keeps the k likeliest tokens and their equals. 0 keeps all; 1 is greedy.
  PerRow<double> top_p = {1, {}};  ///< Of those, keeps the fewest that hold this share, and their equals.
  PerRow<int64_t> seeds;           ///< One seed for all rows gives row r the seed `all + r`.
  PerRow<int64_t> offsets;         ///< Which of its seed's random numbers a row uses.
  PerRow<double> min_p;            ///< Of what `top_p` keeps, drops those under this share of the likeliest's chance.
  int64_t strict = 0;              ///< If set, a row gets -1 if it has NaN or +inf, or nothing but -inf.
};

/// Draws one token for each row. It depends on that row's logits and settings alone.
WOOTZ_API void sample(Context& context, const SampleArgs& args);

struct PenalizeArgs {
  Tensor logits;  ///< In and out: [rows, vocabulary] float32, float16 or bfloat16.
  /// [requests, capacity] int32 or int64: a request's prompt, and then its new tokens. Those outside the vocabulary are
  /// padding. Each request has rows / requests consecutive rows, as it has when drafts are checked.
  Tensor history;
  Tensor lengths;         ///< [rows] int32 or int64: how many of its request's tokens come before each row's.
  Tensor prompt_lengths;  ///< Optional [requests] int32 or int64. By default all tokens are new.
  /// Divides the logit of any token that came before, or multiplies it if it is negative.
  PerRow<double> repetition_penalty = {1, {}};
  PerRow<double> presence_penalty;   ///< Is then taken from the logit of each new token.
  PerRow<double> frequency_penalty;  ///< Likewise, once for each time that the token came.
};

/// Lowers the logits of the tokens that came before. It keeps no state, so rejected drafts need no undoing.
WOOTZ_API void penalize(Context& context, const PenalizeArgs& args);

}  // namespace wootz
