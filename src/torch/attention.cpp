#include "torch/binding.h"

namespace wootz::binding {
namespace {

void attention(const TorchTensor& out, const MaybeTensor& lse, const TorchTensor& q, const TorchTensor& k_cache,
               const TorchTensor& v_cache, const TorchTensor& page_table, const TorchTensor& kv_lens,
               const MaybeTensor& q_starts, double scale, bool causal, int64_t window, double softcap,
               int64_t max_q_len, int64_t split_len) {
  Context& context = context_of(q);
  AttentionArgs args{.out = view(out),
                     .lse = view(lse),
                     .q = view(q),
                     .k_cache = view(k_cache),
                     .v_cache = view(v_cache),
                     .page_table = view(page_table),
                     .kv_lens = view(kv_lens),
                     .q_starts = view(q_starts),
                     .scale = scale,
                     .causal = causal,
                     .window = window,
                     .softcap = softcap,
                     .max_q_len = max_q_len,
                     .split_len = split_len};
  const MaybeTensor scratch = workspace(q, workspace_size(context, args));
  args.workspace = view(scratch);
  wootz::attention(context, args);
}

const Op kOp(
    "attention(Tensor(a!) out, Tensor(b!)? lse, Tensor q, Tensor k_cache, Tensor v_cache, Tensor page_table, "
    "Tensor kv_lens, Tensor? q_starts, float scale, bool causal, int window, float softcap, SymInt max_q_len, int "
    "split_len) -> ()",
    WOOTZ_BOX(attention));

}  // namespace
}  // namespace wootz::binding
