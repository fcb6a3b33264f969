#include "torch/binding.h"

namespace wootz::binding {
namespace {

void delta_rule(const TorchTensor& out, const TorchTensor& q, const TorchTensor& k, const TorchTensor& v,
                const TorchTensor& a, const TorchTensor& b, const TorchTensor& states, const TorchTensor& slots,
                const TorchTensor& lengths, const MaybeTensor& q_starts, int64_t max_q_len, const MaybeTensor& accepted,
                const MaybeTensor& checkpoints, const MaybeTensor& conv_weight, const MaybeTensor& conv_states,
                const MaybeTensor& a_log, const MaybeTensor& dt_bias, const MaybeTensor& z,
                const MaybeTensor& norm_weight, double eps, const Integers& recipe, const MaybeTensor& scales,
                const MaybeTensor& scale) {
  run_or_defer(wootz::delta_rule, q,
               {.out = view(out),
                .q = view(q),
                .k = view(k),
                .v = view(v),
                .a = view(a),
                .b = view(b),
                .states = view(states),
                .slots = view(slots),
                .lengths = view(lengths),
                .q_starts = view(q_starts),
                .max_q_len = max_q_len,
                .accepted = view(accepted),
                .checkpoints = view(checkpoints),
                .conv_weight = view(conv_weight),
                .conv_states = view(conv_states),
                .a_log = view(a_log),
                .dt_bias = view(dt_bias),
                .z = view(z),
                .norm_weight = view(norm_weight),
                .eps = eps,
                .quantizer = quantizer_of(recipe, scales, scale)});
}

const Op kOps[] = {
    {"delta_rule(Tensor(a!) out, Tensor q, Tensor k, Tensor v, Tensor a, Tensor b, Tensor(b!) states, Tensor slots, "
     "Tensor lengths, Tensor? q_starts, int max_q_len, Tensor? accepted, Tensor? checkpoints, Tensor? conv_weight, "
     "Tensor(c!)? conv_states, Tensor? a_log, Tensor? dt_bias, Tensor? z, Tensor? norm_weight, float eps, "
     "int[] recipe, Tensor(d!)? scales, Tensor? scale) -> ()",
     WOOTZ_BOX(delta_rule)}};

}  // namespace
}  // namespace wootz::binding
