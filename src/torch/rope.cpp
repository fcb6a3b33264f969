#include "torch/binding.h"

namespace wootz::binding {
namespace {

void rope(const TorchTensor& positions, const TorchTensor& q, const MaybeTensor& k, const TorchTensor& cos_sin,
          bool interleaved, const MaybeTensor& v, const MaybeTensor& k_cache, const MaybeTensor& v_cache,
          const MaybeTensor& slots, const MaybeTensor& q_weight, const MaybeTensor& k_weight, double eps) {
  wootz::rope(context_of(q), {.positions = view(positions),
                              .q = view(q),
                              .k = view(k),
                              .cos_sin = view(cos_sin),
                              .interleaved = interleaved,
                              .v = view(v),
                              .k_cache = view(k_cache),
                              .v_cache = view(v_cache),
                              .slots = view(slots),
                              .q_weight = view(q_weight),
                              .k_weight = view(k_weight),
                              .eps = eps});
}

const Op kOp(
    "rope(Tensor positions, Tensor(a!) q, Tensor(b!)? k, Tensor cos_sin, bool interleaved, Tensor? v, "
    "Tensor(c!)? k_cache, Tensor(d!)? v_cache, Tensor? slots, Tensor? q_weight, Tensor? k_weight, float eps) -> ()",
    WOOTZ_BOX(rope));

}  // namespace
}  // namespace wootz::binding
