#include "torch/binding.h"

namespace wootz::binding {
namespace {

void activation(const TorchTensor& out, const TorchTensor& x, int64_t function, double alpha, double limit,
                const Integers& recipe, const MaybeTensor& scales, const MaybeTensor& scale) {
  activate(context_of(x), {.out = view(out),
                           .x = view(x),
                           .activation = static_cast<Activation>(function),
                           .alpha = alpha,
                           .limit = limit,
                           .quantizer = quantizer_of(recipe, scales, scale)});
}

const Op kOp(
    "activation(Tensor(a!) out, Tensor x, int function, float alpha, float limit, int[] recipe, Tensor(b!)? scales, "
    "Tensor? scale) -> ()",
    WOOTZ_BOX(activation));

}  // namespace
}  // namespace wootz::binding
