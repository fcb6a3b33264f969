#include "torch/binding.h"

namespace wootz::binding {
namespace {

void route(const TorchTensor& weights, const TorchTensor& ids, const TorchTensor& logits, int64_t scoring,
           const MaybeTensor& bias, int64_t groups, int64_t top_groups, bool renormalize, double scale,
           const MaybeTensor& padding) {
  wootz::route(context_of(logits), {.weights = view(weights),
                                    .ids = view(ids),
                                    .logits = view(logits),
                                    .scoring = static_cast<Scoring>(scoring),
                                    .bias = view(bias),
                                    .groups = groups,
                                    .top_groups = top_groups,
                                    .renormalize = renormalize,
                                    .scale = scale,
                                    .padding = view(padding)});
}

const Op kOp(
    "route(Tensor(a!) weights, Tensor(b!) ids, Tensor logits, int scoring, Tensor? bias, int groups, int top_groups, "
    "bool renormalize, float scale, Tensor? padding) -> ()",
    WOOTZ_BOX(route));

}  // namespace
}  // namespace wootz::binding
