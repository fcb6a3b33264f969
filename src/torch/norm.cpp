#include "torch/binding.h"

namespace wootz::binding {
namespace {

void rms_norm(const TorchTensor& out, const TorchTensor& x, const MaybeTensor& weight, double eps,
              const MaybeTensor& residual) {
  wootz::rms_norm(context_of(x),
                  {.out = view(out), .x = view(x), .weight = view(weight), .residual = view(residual), .eps = eps});
}

const Op kOp("rms_norm(Tensor(a!) out, Tensor x, Tensor? weight, float eps, Tensor(b!)? residual) -> ()",
             WOOTZ_BOX(rms_norm));

}  // namespace
}  // namespace wootz::binding
