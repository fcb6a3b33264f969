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

void gate(const TorchTensor& out, const TorchTensor& x, const TorchTensor& gates, int64_t function,
          const MaybeTensor& weight, double eps, const Integers& recipe, const MaybeTensor& scales,
          const MaybeTensor& scale) {
  run_or_defer(wootz::gate, x,
               {.out = view(out),
                .x = view(x),
                .gates = view(gates),
                .activation = static_cast<Activation>(function),
                .weight = view(weight),
                .eps = eps,
                .quantizer = quantizer_of(recipe, scales, scale)});
}

void rms_norm(const TorchTensor& out, const TorchTensor& x, const MaybeTensor& weight, double eps, double offset,
              const MaybeTensor& residual, bool round_before_weight, const MaybeTensor& x_weight,
              const MaybeTensor& residual_scale, const Integers& recipe, const MaybeTensor& scales,
              const MaybeTensor& scale) {
  run_or_defer(wootz::rms_norm, x,
               {.out = view(out),
                .x = view(x),
                .weight = view(weight),
                .residual = view(residual),
                .eps = eps,
                .quantizer = quantizer_of(recipe, scales, scale),
                .round_before_weight = round_before_weight,
                .offset = offset,
                .x_weight = view(x_weight),
                .residual_scale = view(residual_scale)});
}

void quantize(const TorchTensor& out, const TorchTensor& x, const Integers& recipe, const MaybeTensor& scales,
              const MaybeTensor& scale) {
  run_or_defer(wootz::quantize, x, {.out = view(out), .x = view(x), .quantizer = quantizer_of(recipe, scales, scale)});
}

void tensor_scale(const TorchTensor& out, const TorchTensor& x, double range) {
  wootz::tensor_scale(context_of(x), {.out = view(out), .x = view(x), .range = range});
}

void widen_nvfp4(const TorchTensor& out, const TorchTensor& codes, const TorchTensor& scales, bool swizzled) {
  wootz::widen_nvfp4(context_of(codes),
                     {.out = view(out), .codes = view(codes), .scales = view(scales), .swizzled = swizzled});
}

void permute_cols(const TorchTensor& out, const TorchTensor& x, const TorchTensor& columns) {
  permute_columns(context_of(x), {.out = view(out), .x = view(x), .columns = view(columns)});
}

const Op kOps[] = {
    {"activation(Tensor(a!) out, Tensor x, int function, float alpha, float limit, int[] recipe, Tensor(b!)? scales, "
     "Tensor? scale) -> ()",
     WOOTZ_BOX(activation)},
    {"gate(Tensor(a!) out, Tensor x, Tensor gates, int function, Tensor? weight, float eps, int[] recipe, "
     "Tensor(b!)? scales, Tensor? scale) -> ()",
     WOOTZ_BOX(gate)},
    {"rms_norm(Tensor(a!) out, Tensor x, Tensor? weight, float eps, float offset, Tensor(b!)? residual, "
     "bool round_before_weight, Tensor? x_weight, Tensor? residual_scale, int[] recipe, Tensor(c!)? scales, Tensor? "
     "scale) -> ()",
     WOOTZ_BOX(rms_norm)},
    {"quantize(Tensor(a!) out, Tensor x, int[] recipe, Tensor(b!)? scales, Tensor? scale) -> ()", WOOTZ_BOX(quantize)},
    {"tensor_scale(Tensor(a!) out, Tensor x, float range) -> ()", WOOTZ_BOX(tensor_scale)},
    {"widen_nvfp4(Tensor(a!) out, Tensor codes, Tensor scales, bool swizzled) -> ()", WOOTZ_BOX(widen_nvfp4)},
    {"permute_cols(Tensor(a!) out, Tensor x, Tensor columns) -> ()", WOOTZ_BOX(permute_cols)}};

}  // namespace
}  // namespace wootz::binding
