#include "torch/binding.h"

namespace wootz::binding {
namespace {

void rope(const TorchTensor& positions, const TorchTensor& q, const MaybeTensor& k, const TorchTensor& cos_sin,
          bool interleaved, const MaybeTensor& v, const MaybeTensor& k_cache, const MaybeTensor& v_cache,
          const MaybeTensor& slots, const MaybeTensor& q_weight, const MaybeTensor& k_weight,
          const MaybeTensor& v_weight, double eps, double offset, const MaybeTensor& k_scale,
          const MaybeTensor& v_scale) {
  run_or_defer(wootz::rope, q,
               {.positions = view(positions),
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
                .eps = eps,
                .v_weight = view(v_weight),
                .k_scale = view(k_scale),
                .v_scale = view(v_scale),
                .offset = offset});
}

void write_cache(const TorchTensor& k, const TorchTensor& v, const TorchTensor& k_cache, const TorchTensor& v_cache,
                 const TorchTensor& slots, const MaybeTensor& k_scale, const MaybeTensor& v_scale) {
  wootz::rope(context_of(k), {.k = view(k),
                              .v = view(v),
                              .k_cache = view(k_cache),
                              .v_cache = view(v_cache),
                              .slots = view(slots),
                              .k_scale = view(k_scale),
                              .v_scale = view(v_scale)});
}

void mla_rope(const TorchTensor& positions, const TorchTensor& q_rope, const TorchTensor& latent,
              const TorchTensor& k_rope, const TorchTensor& cos_sin, bool interleaved, const TorchTensor& cache,
              const TorchTensor& slots, const MaybeTensor& weight, double eps, const MaybeTensor& cache_scale) {
  wootz::mla_rope(context_of(q_rope), {.positions = view(positions),
                                       .q_rope = view(q_rope),
                                       .latent = view(latent),
                                       .k_rope = view(k_rope),
                                       .cos_sin = view(cos_sin),
                                       .interleaved = interleaved,
                                       .cache = view(cache),
                                       .slots = view(slots),
                                       .weight = view(weight),
                                       .eps = eps,
                                       .cache_scale = view(cache_scale)});
}

void gather_cache(const TorchTensor& out, const TorchTensor& cache, const TorchTensor& page_table,
                  const TorchTensor& starts, const MaybeTensor& offsets, const MaybeTensor& scale) {
  wootz::gather_cache(context_of(cache), {.out = view(out),
                                          .cache = view(cache),
                                          .page_table = view(page_table),
                                          .starts = view(starts),
                                          .offsets = view(offsets),
                                          .scale = view(scale)});
}

const Op kOps[] = {
    {"rope(Tensor positions, Tensor(a!) q, Tensor(b!)? k, Tensor cos_sin, bool interleaved, Tensor? v, "
     "Tensor(c!)? k_cache, Tensor(d!)? v_cache, Tensor? slots, Tensor? q_weight, Tensor? k_weight, Tensor? v_weight, "
     "float eps, float offset, Tensor? k_scale, Tensor? v_scale) -> ()",
     WOOTZ_BOX(rope)},
    {"write_cache(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, Tensor? k_scale, "
     "Tensor? v_scale) -> ()",
     WOOTZ_BOX(write_cache)},
    {"mla_rope(Tensor positions, Tensor(a!) q_rope, Tensor latent, Tensor(b!) k_rope, Tensor cos_sin, "
     "bool interleaved, Tensor(c!) cache, Tensor slots, Tensor? weight, float eps, Tensor? cache_scale) -> ()",
     WOOTZ_BOX(mla_rope)},
    {"gather_cache(Tensor(a!) out, Tensor cache, Tensor page_table, Tensor starts, Tensor? offsets, Tensor? scale) -> "
     "()",
     WOOTZ_BOX(gather_cache)}};

}  // namespace
}  // namespace wootz::binding
