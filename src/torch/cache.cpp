#include "torch/binding.h"

namespace wootz::binding {
namespace {

void gather_cache(const TorchTensor& out, const TorchTensor& cache, const TorchTensor& page_table,
                  const TorchTensor& starts, const MaybeTensor& offsets, const MaybeTensor& scale) {
  wootz::gather_cache(context_of(cache), {.out = view(out),
                                          .cache = view(cache),
                                          .page_table = view(page_table),
                                          .starts = view(starts),
                                          .offsets = view(offsets),
                                          .scale = view(scale)});
}

const Op kOp(
    "gather_cache(Tensor(a!) out, Tensor cache, Tensor page_table, Tensor starts, Tensor? offsets, Tensor? scale) -> "
    "()",
    WOOTZ_BOX(gather_cache));

}  // namespace
}  // namespace wootz::binding
