#include "torch/binding.h"

namespace wootz::binding {
namespace {

void sample(const TorchTensor& out, const TorchTensor& logits, double temperature, const MaybeTensor& row_temperature,
            int64_t top_k, const MaybeTensor& row_top_k, double top_p, const MaybeTensor& row_top_p, int64_t seed,
            const MaybeTensor& row_seed, int64_t offset, const MaybeTensor& row_offset) {
  wootz::sample(context_of(logits), {.out = view(out),
                                     .logits = view(logits),
                                     .temperature = {temperature, view(row_temperature)},
                                     .top_k = {top_k, view(row_top_k)},
                                     .top_p = {top_p, view(row_top_p)},
                                     .seeds = {seed, view(row_seed)},
                                     .offsets = {offset, view(row_offset)}});
}

const Op kOp(
    "sample(Tensor(a!) out, Tensor logits, float temperature, Tensor? row_temperature, SymInt top_k, Tensor? "
    "row_top_k, "
    "float top_p, Tensor? row_top_p, SymInt seed, Tensor? row_seed, SymInt offset, Tensor? row_offset) -> ()",
    WOOTZ_BOX(sample));

}  // namespace
}  // namespace wootz::binding
