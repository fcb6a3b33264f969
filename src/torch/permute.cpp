#include "torch/binding.h"

namespace wootz::binding {
namespace {

void permute_cols(const TorchTensor& out, const TorchTensor& x, const TorchTensor& columns) {
  permute_columns(context_of(x), {.out = view(out), .x = view(x), .columns = view(columns)});
}

const Op kOp("permute_cols(Tensor(a!) out, Tensor x, Tensor columns) -> ()", WOOTZ_BOX(permute_cols));

}  // namespace
}  // namespace wootz::binding
