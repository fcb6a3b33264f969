#include "torch/binding.h"

namespace wootz::binding {
namespace {

int64_t packed_size(const Integers& spec) { return wootz::packed_size(spec_of(spec)); }

void pack(const MaybeTensor& out, const Integers& spec, const TorchTensor& codes, const MaybeTensor& scales,
          const MaybeTensor& row_scales, const MaybeTensor& zeros, const MaybeTensor& misfit) {
  wootz::pack(context_of(codes), {.out = view(out),
                                  .spec = spec_of(spec),
                                  .codes = view(codes),
                                  .scales = view(scales),
                                  .row_scales = view(row_scales),
                                  .zeros = view(zeros),
                                  .misfit = view(misfit)});
}

void dequantize(const TorchTensor& out, const TorchTensor& weight, const Integers& spec,
                const MaybeTensor& weight_scales, const MaybeTensor& rows) {
  wootz::dequantize(context_of(weight), {.out = view(out),
                                         .weight = view(weight),
                                         .spec = spec_of(spec),
                                         .weight_scales = view(weight_scales),
                                         .rows = view(rows)});
}

void linear(const AllReduceArgs* reduce, const TorchTensor& out, const TorchTensor& x, const TorchTensor& weight,
            const Integers& spec, const MaybeTensor& bias, const MaybeTensor& residual, int64_t activation,
            const MaybeTensor& weight_scales, const MaybeTensor& x_scales, const MaybeTensor& out_scale,
            const MaybeTensor& normalized, const MaybeTensor& norm_weight, double eps, double norm_offset,
            const MaybeTensor& x_group_scales, bool x_swizzled, bool in_layer) {
  const LinearArgs args{.out = view(out),
                        .x = view(x),
                        .weight = view(weight),
                        .spec = spec_of(spec),
                        .bias = view(bias),
                        .residual = view(residual),
                        .activation = static_cast<Activation>(activation),
                        .weight_scales = view(weight_scales),
                        .x_scales = view(x_scales),
                        .out_scale = view(out_scale),
                        .normalized = view(normalized),
                        .norm_weight = view(norm_weight),
                        .eps = eps,
                        .x_group_scales = view(x_group_scales),
                        .x_swizzled = x_swizzled,
                        .reduce = reduce,
                        .norm_offset = norm_offset,
                        .in_layer = in_layer};
  run_or_defer(wootz::linear, x, args, !reduce && args.x.dims == 2);
}

#define WOOTZ_LINEAR                                                                                          \
  "Tensor(a!) out, Tensor x, Tensor weight, int[] spec, Tensor? bias, Tensor? residual, int activation, "     \
  "Tensor? weight_scales, Tensor? x_scales, Tensor? out_scale, Tensor(b!)? normalized, Tensor? norm_weight, " \
  "float eps, float norm_offset, Tensor? x_group_scales, bool x_swizzled, bool in_layer"

void lora(const TorchTensor& y, const TorchTensor& x, const std::vector<TorchTensor>& a,
          const std::vector<TorchTensor>& b, const TorchTensor& ids) {
  std::vector<LoraSlice> slices(std::max(a.size(), b.size()));
  for (size_t i = 0; i < a.size(); ++i) slices[i].a = view(a[i]);
  for (size_t i = 0; i < b.size(); ++i) slices[i].b = view(b[i]);
  const LoraArgs args{
      .y = view(y), .x = view(x), .slices = slices.data(), .slice_count = std::ssize(slices), .ids = view(ids)};
  run_with_workspace(wootz::lora, x, args);
}

const Op kOps[] = {
    {"_packed_size(int[] spec) -> int", WOOTZ_BOX(packed_size)},
    {"pack(Tensor(a!)? out, int[] spec, Tensor codes, Tensor? scales, Tensor? row_scales, Tensor? zeros, "
     "Tensor(b!)? misfit) -> ()",
     WOOTZ_BOX(pack)},
    {"dequantize(Tensor(a!) out, Tensor weight, int[] spec, Tensor? weight_scales, Tensor? rows) -> ()",
     WOOTZ_BOX(dequantize)},
    {"linear(" WOOTZ_LINEAR ") -> ()", WOOTZ_BOX(Reducible<linear>::alone)},
    {"linear_all_reduce(" WOOTZ_LINEAR ", " WOOTZ_REDUCTION ") -> ()", WOOTZ_BOX(Reducible<linear>::reduced)},
    {"lora(Tensor(a!) y, Tensor x, Tensor[] a, Tensor[] b, Tensor ids) -> ()", WOOTZ_BOX(lora)}};

}  // namespace
}  // namespace wootz::binding
