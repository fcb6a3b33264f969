#pragma once

#include "wootz/linear.h"

namespace wootz {

/// One projection of all the experts: what `linear` takes for each, stacked along a first dimension. It is
/// prefetchable.
struct ExpertWeights {
  Tensor weight;
  WeightSpec spec;
  Tensor weight_scales;
  /// Optional [experts] float32, with any stride: the static FP8 scale or the global NVFP4 scale of the activations.
  /// Without it each row gets one of its own, or with block scales one for each 128 values.
  Tensor input_scales;
  Tensor bias;  ///< Optional [experts, n], in the dtype of `out`. That of `down` is added before the routing's weight.
};

struct MoeArgs {
  Tensor out;  ///< [tokens, hidden]: float16 or bfloat16; on the CPU, float32 too.
  /// Shaped as `out`, and in its dtype. It is quantised on the way if the experts ask for that, unless it comes with
  /// `x_scales`. Then both are as for `linear`.
  Tensor x;
  Tensor x_scales;
  Tensor weights;  ///< [tokens, top_k] float32. One column more is the weight of any shared experts.
  Tensor ids;      ///< [tokens, top_k] int32 or int64. One that names no expert, as -1, adds nothing.
  /// Gated, [2 * width, hidden] each. All experts share `x`, so only the first of its `input_scales` is used.
  ExpertWeights gate_up;
  ExpertWeights down;  ///< [hidden, width] each, in the same format and precision.
  int64_t shared = 0;  ///< So many experts at the end take every token, by default with weight 1, and have no id.
  Tensor expert_map;   ///< Optional [ids] int32: each id's place among these experts, or -1 if it is elsewhere.
  Tensor residual;     ///< Optional, as `out`. May be `out`.
  Activation activation =
      Activation::silu;  ///< Any gated one. The gate is the first half of the rows, for swigluoai too.
  double alpha = 1.702;
  double limit = 0;
  Tensor workspace;  ///< [workspace_size] uint8, aligned to 16 bytes.

  Tensor x_group_scales;  ///< Optional, as for `linear`.
  int64_t x_swizzled = 0;

  /// Optional, as for `linear`. The kernel that adds up a token's experts and `residual` sends that sum to the peers.
  const AllReduceArgs* reduce = nullptr;
};

/// The bytes that `moe` needs for these arguments, and for the same with fewer tokens.
WOOTZ_API int64_t workspace_size(const Context& context, const MoeArgs& args);

/// out = residual + the sum of weight * down(activation(gate_up(x))) over a token's experts, in the order of its ids.
///
/// The activation's result and each expert's are rounded to the dtype of `out`. All else is float32.
WOOTZ_API void moe(Context& context, const MoeArgs& args);

struct BatchedMoeArgs {
  Tensor out;                   ///< [experts, capacity, hidden]. Rows past an expert's count are left as they are.
  Tensor x;                     ///< Shaped as `out`, and in its dtype, or in FP8 with `x_scales`.
  Tensor x_scales;              ///< Optional [experts, capacity, groups] float32, in any strides.
  Tensor counts;                ///< [experts] int32. The CPU refuses those that do not fit, and a GPU cuts them short.
  ExpertWeights gate_up, down;  ///< As for `moe`.
  int64_t max_rows = 0;         ///< The most that `counts` add up to, which sizes the workspace. 0 is all the rows.
  int64_t expected_rows = 0;    ///< What they usually add up to. It only affects speed.
  Activation activation = Activation::silu;
  double alpha = 1.702;
  double limit = 0;
  Tensor workspace;
};

WOOTZ_API int64_t workspace_size(const Context& context, const BatchedMoeArgs& args);

/// out[e] = down(activation(gate_up(x[e]))) by expert e, for the first counts[e] rows. It rounds as `moe` does.
WOOTZ_API void moe_batched(Context& context, const BatchedMoeArgs& args);

}  // namespace wootz
