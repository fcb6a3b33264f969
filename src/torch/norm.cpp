#include "torch/binding.h"

namespace wootz::binding {
namespace {

void rms_norm(const TorchTensor& out, const TorchTensor& x, const MaybeTensor& weight, double eps,
              const MaybeTensor& residual, bool round_before_weight, const Integers& recipe, const MaybeTensor& scales,
              const MaybeTensor& scale) {
  wootz::rms_norm(context_of(x), {.out = view(out),
                                  .x = view(x),
                                  .weight = view(weight),
                                  .residual = view(residual),
                                  .eps = eps,
                                  .quantizer = quantizer_of(recipe, scales, scale),
                                  .round_before_weight = round_before_weight});
}

const Op kOp(
    "rms_norm(Tensor(a!) out, Tensor x, Tensor? weight, float eps, Tensor(b!)? residual, bool round_before_weight, "
    "int[] recipe, Tensor(c!)? scales, Tensor? scale) -> ()",
    WOOTZ_BOX(rms_norm));

}  // namespace
}  // namespace wootz::binding
