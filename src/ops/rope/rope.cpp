#include "core/check.h"
#include "core/table.h"
#include "ops/rope/kernels.h"

namespace wootz {
namespace {

const Table<RopeArgs> kKernels("rope", {{"cuda_rope", feature::cuda, WOOTZ_IF_CUDA(cuda_rope)},
                                        {"cpu_rope", feature::cpu, cpu_rope}});

}  // namespace

void rope(Context& context, const RopeArgs& given) {
  const auto args = upgrade(given);
  const Check check("rope", context.device());
  check.tensor("q", args.q, kFloats, {kAny, kAny, kAny});
  const DType dtype = args.q.dtype;
  const int64_t tokens = args.q.shape[0], dim = args.q.shape[2];
  check.tensor("positions", args.positions, kIndices, {tokens});
  check.optional("k", args.k, dtype, {tokens, kAny, dim});
  check.apart("k", args.k, "q", args.q);
  check.tensor("cos_sin", args.cos_sin, DTypes(dtype) | DType::float32, {kAny, kAny});
  const int64_t rotary_dim = args.cos_sin.shape[1];
  check.that(rotary_dim % 2 == 0 && rotary_dim <= dim, "cos_sin has width ", rotary_dim,
             ", expected an even one of at most ", dim);
  check.that(args.cos_sin.shape[0] > 0 || tokens == 0, "cos_sin has no rows");
  check.optional("q_weight", args.q_weight, dtype, {dim});
  check.optional("k_weight", args.k_weight, dtype, {dim});
  check.that(args.eps >= 0, "eps is ", args.eps, ", expected 0 or more");

  if (args.v || args.k_cache || args.v_cache || args.slots) {
    check.tensor("k", args.k, dtype, {tokens, kAny, dim});
    const int64_t kv_heads = args.k.shape[1];
    check.tensor("v", args.v, dtype, {tokens, kv_heads, dim});
    check.tensor("k_cache", args.k_cache, dtype, {kAny, kAny, kv_heads, dim});
    check.tensor("v_cache", args.v_cache, dtype, {args.k_cache.shape[0], args.k_cache.shape[1], kv_heads, dim});
    check.tensor("slots", args.slots, kIndices, {tokens});
  }
  if (tokens && dim) kKernels.run(context, args);
}

}  // namespace wootz
