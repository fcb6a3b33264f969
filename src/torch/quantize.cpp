#include "torch/binding.h"

namespace wootz::binding {
namespace {

void quantize(const TorchTensor& out, const TorchTensor& x, const Integers& recipe, const MaybeTensor& scales,
              const MaybeTensor& scale) {
  wootz::quantize(context_of(x), {.out = view(out), .x = view(x), .quantizer = quantizer_of(recipe, scales, scale)});
}

void tensor_scale(const TorchTensor& out, const TorchTensor& x, double range) {
  wootz::tensor_scale(context_of(x), {.out = view(out), .x = view(x), .range = range});
}

void widen_nvfp4(const TorchTensor& out, const TorchTensor& codes, const TorchTensor& scales, bool swizzled) {
  wootz::widen_nvfp4(context_of(codes),
                     {.out = view(out), .codes = view(codes), .scales = view(scales), .swizzled = swizzled});
}

const Op kOps[] = {
    {"quantize(Tensor(a!) out, Tensor x, int[] recipe, Tensor(b!)? scales, Tensor? scale) -> ()", WOOTZ_BOX(quantize)},
    {"tensor_scale(Tensor(a!) out, Tensor x, float range) -> ()", WOOTZ_BOX(tensor_scale)},
    {"widen_nvfp4(Tensor(a!) out, Tensor codes, Tensor scales, bool swizzled) -> ()", WOOTZ_BOX(widen_nvfp4)}};

}  // namespace
}  // namespace wootz::binding
