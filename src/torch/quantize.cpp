#include "torch/binding.h"

namespace wootz::binding {
namespace {

void quantize_nvfp4(const TorchTensor& codes, const TorchTensor& scales, const TorchTensor& x,
                    const TorchTensor& scale) {
  wootz::quantize_nvfp4(context_of(x),
                        {.codes = view(codes), .scales = view(scales), .x = view(x), .scale = view(scale)});
}

const Op kOp("quantize_nvfp4(Tensor(a!) codes, Tensor(b!) scales, Tensor x, Tensor scale) -> ()",
             WOOTZ_BOX(quantize_nvfp4));

}  // namespace
}  // namespace wootz::binding
