#include "torch/binding.h"

namespace wootz::binding {
namespace {

void moe(const AllReduceArgs* reduce, const TorchTensor& out, const TorchTensor& x, const MaybeTensor& x_scales,
         const TorchTensor& weights, const TorchTensor& ids, const TorchTensor& gate_up, const Integers& gate_up_spec,
         const MaybeTensor& gate_up_scales, const MaybeTensor& gate_up_input_scales, const MaybeTensor& gate_up_bias,
         const TorchTensor& down, const Integers& down_spec, const MaybeTensor& down_scales,
         const MaybeTensor& down_input_scales, const MaybeTensor& down_bias, int64_t shared,
         const MaybeTensor& expert_map, const MaybeTensor& residual, int64_t activation, double alpha, double limit,
         const MaybeTensor& x_group_scales, bool x_swizzled) {
  const MoeArgs args{
      .out = view(out),
      .x = view(x),
      .x_scales = view(x_scales),
      .weights = view(weights),
      .ids = view(ids),
      .gate_up = {view(gate_up), spec_of(gate_up_spec), view(gate_up_scales), view(gate_up_input_scales),
                  view(gate_up_bias)},
      .down = {view(down), spec_of(down_spec), view(down_scales), view(down_input_scales), view(down_bias)},
      .shared = shared,
      .expert_map = view(expert_map),
      .residual = view(residual),
      .activation = static_cast<Activation>(activation),
      .alpha = alpha,
      .limit = limit,
      .x_group_scales = view(x_group_scales),
      .x_swizzled = x_swizzled,
      .reduce = reduce};
  run_or_defer(wootz::moe, x, args, !reduce);
}

void moe_batched(const TorchTensor& out, const TorchTensor& x, const MaybeTensor& x_scales, const TorchTensor& counts,
                 const TorchTensor& gate_up, const Integers& gate_up_spec, const MaybeTensor& gate_up_scales,
                 const MaybeTensor& gate_up_input_scales, const MaybeTensor& gate_up_bias, const TorchTensor& down,
                 const Integers& down_spec, const MaybeTensor& down_scales, const MaybeTensor& down_input_scales,
                 const MaybeTensor& down_bias, int64_t max_rows, int64_t expected_rows, int64_t activation,
                 double alpha, double limit) {
  const BatchedMoeArgs args{
      .out = view(out),
      .x = view(x),
      .x_scales = view(x_scales),
      .counts = view(counts),
      .gate_up = {view(gate_up), spec_of(gate_up_spec), view(gate_up_scales), view(gate_up_input_scales),
                  view(gate_up_bias)},
      .down = {view(down), spec_of(down_spec), view(down_scales), view(down_input_scales), view(down_bias)},
      .max_rows = max_rows,
      .expected_rows = expected_rows,
      .activation = static_cast<Activation>(activation),
      .alpha = alpha,
      .limit = limit};
  run_with_workspace(wootz::moe_batched, x, args);
}

#define WOOTZ_EXPERTS                                                                                                \
  "Tensor gate_up, int[] gate_up_spec, Tensor? gate_up_scales, Tensor? gate_up_input_scales, Tensor? gate_up_bias, " \
  "Tensor down, int[] down_spec, Tensor? down_scales, Tensor? down_input_scales, Tensor? down_bias"
#define WOOTZ_MOE                                                                                  \
  "Tensor(a!) out, Tensor x, Tensor? x_scales, Tensor weights, Tensor ids, " WOOTZ_EXPERTS         \
  ", int shared, Tensor? expert_map, Tensor? residual, int activation, float alpha, float limit, " \
  "Tensor? x_group_scales, bool x_swizzled"

void route(const TorchTensor& weights, const TorchTensor& ids, const TorchTensor& logits, int64_t scoring,
           const MaybeTensor& bias, int64_t groups, int64_t top_groups, bool renormalize, double scale,
           const MaybeTensor& padding, const MaybeTensor& expert_scales, const MaybeTensor& shared_logits) {
  run_or_defer(wootz::route, logits,
               {.weights = view(weights),
                .ids = view(ids),
                .logits = view(logits),
                .scoring = static_cast<Scoring>(scoring),
                .bias = view(bias),
                .groups = groups,
                .top_groups = top_groups,
                .renormalize = renormalize,
                .scale = scale,
                .padding = view(padding),
                .expert_scales = view(expert_scales),
                .shared_logits = view(shared_logits)});
}

const Op kOps[] = {
    {"moe(" WOOTZ_MOE ") -> ()", WOOTZ_BOX(Reducible<moe>::alone)},
    {"moe_all_reduce(" WOOTZ_MOE ", " WOOTZ_REDUCTION ") -> ()", WOOTZ_BOX(Reducible<moe>::reduced)},
    {"moe_batched(Tensor(a!) out, Tensor x, Tensor? x_scales, Tensor counts, " WOOTZ_EXPERTS
     ", int max_rows, int expected_rows, int activation, float alpha, float limit) -> ()",
     WOOTZ_BOX(moe_batched)},
    {"route(Tensor(a!) weights, Tensor(b!) ids, Tensor logits, int scoring, Tensor? bias, int groups, int top_groups, "
     "bool renormalize, float scale, Tensor? padding, Tensor? expert_scales, Tensor? shared_logits) -> ()",
     WOOTZ_BOX(route)}};

}  // namespace
}  // namespace wootz::binding
