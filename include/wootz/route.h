#pragma once

#include "wootz/context.h"

namespace wootz {

enum class Scoring : int64_t { softmax, sigmoid };

struct RouteArgs {
  Tensor weights;  ///< Out: [tokens, top_k] float32, and one column more with `shared_logits`.
  Tensor ids;      ///< Out: [tokens, top_k] int32, best first.
  Tensor logits;   ///< [tokens, experts]: float32, float16 or bfloat16. At most 1,024 experts.
  Scoring scoring = Scoring::softmax;
  Tensor bias;  ///< Optional [experts], in any of those dtypes. It is added to the scores for choosing only.
  /// Experts are chosen only from the best `top_groups` of so many equal runs. A run counts as much as its best score,
  /// or with a bias, as its best two together.
  int64_t groups = 1;
  int64_t top_groups = 1;
  int64_t renormalize = 1;  ///< Whether a token's weights are divided by their sum.
  double scale = 1;         ///< Multiplies them after that.
  Tensor padding;           ///< Optional [tokens] uint8. Where it is not 0, ids are -1 and weights are 0.
  Tensor expert_scales;     ///< Optional [experts] float32. Each multiplies its expert's weights last.
  /// Optional [tokens, 1], in any of those dtypes. Their sigmoids follow the weights, for `moe`'s shared experts.
  Tensor shared_logits;
};

/// Chooses each token's experts. Ties go to the lower id, and NaN comes last, so a token's ids always differ.
WOOTZ_API void route(Context& context, const RouteArgs& args);

}  // namespace wootz
