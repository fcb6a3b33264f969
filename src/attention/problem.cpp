#include "attention/problem.h"
#include "attention/schedule.h"

namespace wootz {

void check_lengths(const Check& check, const Tensor& kv_lens, const Tensor& q_starts, int64_t tokens, int64_t window) {
  check.tensor("kv_lens", kv_lens, DType::int32, {q_starts ? kAny : tokens});
  check.that(kv_lens.shape[0] < kMaxRequests, "kv_lens has ", kv_lens.shape[0], " requests, expected under 2^24");
  check.optional("q_starts", q_starts, DType::int32, {kv_lens.shape[0] + 1});
  check.that(window >= 0, "window is ", window, ", expected 0 or more");
}

void check_inputs(const Check& check, const Attention& a) {
  check.that(a.tokens() * a.heads() <= kMaxPositions, "q has ", a.tokens() * a.heads(),
             " heads in all, expected under 2^30");
  check_lengths(check, a.kv_lens, a.q_starts, a.tokens(), a.window);
  check.optional("page_table", a.page_table, DType::int32, {a.requests(), kAny});
  check.optional("kv_starts", a.kv_starts, DType::int32, {a.requests()});
  check.that(!a.page_table || !a.kv_starts, "page_table and kv_starts are both given, expected at most one");
  const int64_t pages = a.kv_starts ? 1 : a.requests();
  check.that(a.page_table || a.k_cache.shape[0] == pages, "the cache has ", a.k_cache.shape[0], " pages, expected ",
             pages, " without a page_table");
  check.optional("plan", a.plan, DType::int64, {a.requests() + 1});
  a.check(check, a.q);
}

bool check_outputs(const Check& check, const Attention& a, const DeviceInfo& device) {
  check.tensor("out", a.out, a.out_scale ? DType::float8_e4m3 : a.q.dtype, {a.tokens(), a.heads(), a.value_dim()});
  check.optional("out_scale", a.out_scale, DType::float32, {1, 1});
  check.that(!a.out_scale || a.heads() < 2 || a.out.strides[1] == a.value_dim(), "out has heads ", a.out.strides[1],
             " apart, expected ", a.value_dim(), " in FP8");
  check.optional("lse", a.lse, DType::float32, {a.heads(), a.tokens()});
  check.writes("out"), check.writes("lse");
  check.workspace(a.workspace, workspace_bytes(a, device));
  return a.tokens() && a.heads();
}

bool in_eights(const Attention& a) {
  for (const Tensor* tensor : {&a.q, &a.q_rope, &a.k_cache, &a.v_cache}) {
    if (!Rows(*tensor).indexed) return false;
  }
  return (a.q.shape[2] | a.dim() | a.value_dim()) % 8 == 0 && rows_aligned(16, a.q, a.q_rope) &&
         rows_aligned(8 * size_of(a.out.dtype), a.out) &&
         rows_aligned(8 * size_of(a.k_cache.dtype), a.k_cache, a.v_cache);
}

}  // namespace wootz
