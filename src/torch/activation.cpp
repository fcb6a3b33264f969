#include "torch/binding.h"

namespace wootz::binding {
namespace {

void silu_and_mul(const TorchTensor& out, const TorchTensor& x) {
  wootz::silu_and_mul(context_of(x), {.out = view(out), .x = view(x)});
}

const Op kOp("silu_and_mul(Tensor(a!) out, Tensor x) -> ()", WOOTZ_BOX(silu_and_mul));

}  // namespace
}  // namespace wootz::binding
