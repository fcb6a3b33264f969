#include "torch/binding.h"

namespace wootz::binding {
namespace {

void attention(const TorchTensor& out, const MaybeTensor& lse, const TorchTensor& q, const TorchTensor& k_cache,
               const TorchTensor& v_cache, const MaybeTensor& page_table, const TorchTensor& kv_lens,
               const MaybeTensor& q_starts, double scale, bool causal, int64_t window, double softcap,
               int64_t max_q_len, int64_t split_len, const MaybeTensor& k_scale, const MaybeTensor& v_scale,
               const MaybeTensor& sinks, const MaybeTensor& kv_starts, const MaybeTensor& plan,
               const MaybeTensor& out_scale) {
  run_or_defer(wootz::attention, q,
               {.out = view(out),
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
                .split_len = split_len,
                .k_scale = view(k_scale),
                .v_scale = view(v_scale),
                .sinks = view(sinks),
                .kv_starts = view(kv_starts),
                .plan = view(plan),
                .out_scale = view(out_scale)});
}

void mla_attention(const TorchTensor& out, const MaybeTensor& lse, const TorchTensor& q, const TorchTensor& q_rope,
                   const TorchTensor& cache, const MaybeTensor& page_table, const TorchTensor& kv_lens,
                   const MaybeTensor& q_starts, double scale, bool causal, int64_t window, double softcap,
                   int64_t max_q_len, int64_t split_len, const MaybeTensor& cache_scale, const MaybeTensor& sinks,
                   const MaybeTensor& plan) {
  run_with_workspace(wootz::mla_attention, q,
                     {.out = view(out),
                      .lse = view(lse),
                      .q = view(q),
                      .q_rope = view(q_rope),
                      .cache = view(cache),
                      .page_table = view(page_table),
                      .kv_lens = view(kv_lens),
                      .q_starts = view(q_starts),
                      .scale = scale,
                      .causal = causal,
                      .window = window,
                      .softcap = softcap,
                      .max_q_len = max_q_len,
                      .split_len = split_len,
                      .cache_scale = view(cache_scale),
                      .sinks = view(sinks),
                      .plan = view(plan)});
}

void attention_plan(const TorchTensor& plan, const TorchTensor& kv_lens, const MaybeTensor& q_starts, int64_t window) {
  wootz::attention_plan(context_of(kv_lens),
                        {.plan = view(plan), .kv_lens = view(kv_lens), .q_starts = view(q_starts), .window = window});
}

void merge_attn_states(const TorchTensor& out, const MaybeTensor& lse, const TorchTensor& a, const TorchTensor& a_lse,
                       const TorchTensor& b, const TorchTensor& b_lse) {
  wootz::merge_attn_states(
      context_of(a),
      {.out = view(out), .lse = view(lse), .a = view(a), .a_lse = view(a_lse), .b = view(b), .b_lse = view(b_lse)});
}

const Op kOps[] = {
    {"attention(Tensor(a!) out, Tensor(b!)? lse, Tensor q, Tensor k_cache, Tensor v_cache, Tensor? page_table, "
     "Tensor kv_lens, Tensor? q_starts, float scale, bool causal, int window, float softcap, SymInt max_q_len, "
     "int split_len, Tensor? k_scale, Tensor? v_scale, Tensor? sinks, Tensor? kv_starts, Tensor? plan, Tensor? "
     "out_scale) -> ()",
     WOOTZ_BOX(attention)},
    {"mla_attention(Tensor(a!) out, Tensor(b!)? lse, Tensor q, Tensor q_rope, Tensor cache, Tensor? page_table, "
     "Tensor kv_lens, Tensor? q_starts, float scale, bool causal, int window, float softcap, SymInt max_q_len, "
     "int split_len, Tensor? cache_scale, Tensor? sinks, Tensor? plan) -> ()",
     WOOTZ_BOX(mla_attention)},
    {"attention_plan(Tensor(a!) plan, Tensor kv_lens, Tensor? q_starts, int window) -> ()", WOOTZ_BOX(attention_plan)},
    {"merge_attn_states(Tensor(a!) out, Tensor(b!)? lse, Tensor a, Tensor a_lse, Tensor b, Tensor b_lse) -> ()",
     WOOTZ_BOX(merge_attn_states)}};

}  // namespace
}  // namespace wootz::binding
