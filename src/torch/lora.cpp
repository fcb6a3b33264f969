#include "torch/binding.h"

namespace wootz::binding {
namespace {

void lora(const TorchTensor& y, const TorchTensor& x, const std::vector<TorchTensor>& a,
          const std::vector<TorchTensor>& b, const TorchTensor& ids) {
  std::vector<LoraSlice> slices(std::max(a.size(), b.size()));
  for (size_t i = 0; i < a.size(); ++i) slices[i].a = view(a[i]);
  for (size_t i = 0; i < b.size(); ++i) slices[i].b = view(b[i]);
  Context& context = context_of(x);
  LoraArgs args{
      .y = view(y), .x = view(x), .slices = slices.data(), .slice_count = std::ssize(slices), .ids = view(ids)};
  const MaybeTensor scratch = workspace(x, workspace_size(context, args));
  args.workspace = view(scratch);
  wootz::lora(context, args);
}

const Op kOp("lora(Tensor(a!) y, Tensor x, Tensor[] a, Tensor[] b, Tensor ids) -> ()", WOOTZ_BOX(lora));

}  // namespace
}  // namespace wootz::binding
