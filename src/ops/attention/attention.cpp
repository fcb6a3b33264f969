#include "core/check.h"
#include "core/table.h"
#include "ops/attention/plan.h"

namespace wootz {
namespace {

constexpr int64_t kMaxDim = 256;

const Table<AttentionArgs> kKernels("attention", {{"cuda_attention", feature::cuda, WOOTZ_IF_CUDA(cuda_attention)},
                                                  {"cpu_attention", feature::cpu, cpu_attention}});

void check_inputs(const Check& check, const AttentionArgs& args) {
  check.tensor("q", args.q, check.matrix_dtypes(), {kAny, kAny, kAny});
  const int64_t tokens = args.q.shape[0], heads = args.q.shape[1], dim = args.q.shape[2];
  check.that(dim > 0 && dim <= kMaxDim, "q has heads of ", dim, " values, expected 1 to ", kMaxDim);
  check.that(tokens * heads <= kMaxPositions, "q has ", tokens * heads, " heads in all, expected under 2^30");
  check.tensor("k_cache", args.k_cache, args.q.dtype, {kAny, kAny, kAny, dim});
  const int64_t kv_heads = args.k_cache.shape[2];
  check.tensor("v_cache", args.v_cache, args.q.dtype, {args.k_cache.shape[0], args.k_cache.shape[1], kv_heads, dim});
  check.that(kv_heads > 0 && heads % kv_heads == 0, "q has ", heads, " heads, expected a multiple of k_cache's ",
             kv_heads);

  check.tensor("kv_lens", args.kv_lens, DType::int32, {args.q_starts ? kAny : tokens});
  const int64_t requests = args.kv_lens.shape[0];
  check.that(requests <= kMaxPositions, "kv_lens has ", requests, " requests, expected under 2^30");
  check.tensor("page_table", args.page_table, DType::int32, {requests, kAny});
  check.optional("q_starts", args.q_starts, DType::int32, {requests + 1});

  check.that(std::isfinite(args.scale), "scale is ", args.scale, ", expected a finite number");
  check.that(args.softcap >= 0 && std::isfinite(args.softcap), "softcap is ", args.softcap, ", expected 0 or more");
  check.that(args.window >= 0, "window is ", args.window, ", expected 0 or more");
  check.that(args.max_q_len >= 0, "max_q_len is ", args.max_q_len, ", expected 0 or more");
  check.that(args.split_len >= 0 && args.split_len <= kMaxPositions && args.split_len % kTileKeys == 0, "split_len is ",
             args.split_len, ", expected a multiple of ", kTileKeys, " under 2^30");
}

int64_t bytes_needed(const Context& context, const AttentionArgs& args) {
  if (!context.device().is_cuda()) return 0;
  return most_partial_rows(args, context.info()) * (args.q.shape[2] + 1) * size_of(DType::float32);
}

}  // namespace

int64_t workspace_size(const Context& context, const AttentionArgs& given) {
  const auto args = upgrade(given);
  check_inputs(Check("attention", context.device()), args);
  return bytes_needed(context, args);
}

void attention(Context& context, const AttentionArgs& given) {
  const auto args = upgrade(given);
  const Check check("attention", context.device());
  check_inputs(check, args);
  const int64_t tokens = args.q.shape[0], heads = args.q.shape[1];
  check.tensor("out", args.out, args.q.dtype, {tokens, heads, args.q.shape[2]});
  check.optional("lse", args.lse, DType::float32, {heads, tokens});
  if (const int64_t bytes = bytes_needed(context, args)) {
    check.tensor("workspace", args.workspace, DType::uint8, {kAny});
    check.that(args.workspace.shape[0] >= bytes, "workspace has ", args.workspace.shape[0], " bytes, expected ", bytes);
    check.aligned("workspace", args.workspace);
  }
  if (tokens && heads) kKernels.run(context, args);
}

}  // namespace wootz
