#include <functional>

#include "core/check.h"
#include "core/parallel.h"
#include "core/table.h"
#include "ops/rope/kernels.h"

namespace wootz {
namespace {

void cpu_rope(Context& context, const RopeArgs& args) {
  const Check check("rope", Device::cpu());
  for (int64_t token = 0; args.positions && token < tokens_of(args); ++token) {
    const int64_t position = Indices(args.positions)[token];
    check.that(position >= 0 && position < args.cos_sin.shape[0], "positions has ", position, " for token ", token,
               ", expected a row of cos_sin, from 0 to ", args.cos_sin.shape[0] - 1);
  }
  with_rope_params(args, [&](const auto& params) {
    // Threads share out the heads, so that of two tokens with one slot the later wins.
    parallel_for(context, params.heads(), 8 * (args.q.elements() + args.k.elements()), [&](int64_t begin, int64_t end) {
      for (int64_t token = 0; token < tokens_of(args); ++token) {
        for (auto head = static_cast<int>(begin); head < end; ++head)
          params.process(token, head, 0, 1, std::identity{});
      }
    });
  });
}

bool in_eights(const RopeArgs& a) {
  const int64_t widest = std::max({a.q.shape[2], a.k.shape[2], a.v.shape[2]});
  const int64_t heads = tokens_of(a) * (a.q.shape[1] + a.k.shape[1] + a.v.shape[1]);
  return k16BitFloats.contains((a.q ? a.q : a.k).dtype) && (a.q.shape[2] | a.k.shape[2] | a.v.shape[2]) % 8 == 0 &&
         rotates_in_eights(a) && widest <= 512 &&
         std::max(heads, a.k_cache.shape[0] * a.k_cache.shape[1]) <= kMaxPositions &&
         rows_aligned(16, a.q, a.k, a.v, a.q_weight, a.k_weight, a.v_weight, a.cos_sin) &&
         rows_aligned(std::max<int64_t>(8 * size_of(a.k_cache.dtype), 1), a.k_cache, a.v_cache);
}

const Table<RopeArgs> kKernels("rope", {{"cuda_vector_rope", feature::cuda, WOOTZ_IF_CUDA(cuda_vector_rope), in_eights,
                                         "16-bit heads of aligned eights of values, up to 512"},
                                        {"cuda_rope", feature::cuda, WOOTZ_IF_CUDA(cuda_rope)},
                                        {"cpu_rope", feature::cpu, cpu_rope}});

void check_rotation(const Check& check, const RopeArgs& args) {
  check.tensor("q", args.q, kFloats, {kAny, kAny, kAny});
  const int64_t tokens = args.q.shape[0], dim = args.q.shape[2];
  check.tensor("positions", args.positions, kIndices, {tokens});
  check.optional("k", args.k, args.q.dtype, {tokens, kAny, dim});
  check.tensor("cos_sin", args.cos_sin, DTypes(args.q.dtype) | DType::float32, {kAny, kAny});
  const int64_t rotary_dim = args.cos_sin.shape[1];
  check.that(rotary_dim % 2 == 0 && rotary_dim <= dim, "cos_sin has width ", rotary_dim,
             ", expected an even one of at most ", dim);
  check.that(args.cos_sin.shape[0] > 0 || tokens == 0, "cos_sin has no rows, expected one for each position");
}

void check_cache_write(const Check& check, const RopeArgs& args) {
  check.tensor("k", args.k, kFloats, {kAny, kAny, kAny});
  const int64_t tokens = args.k.shape[0], kv_heads = args.k.shape[1];
  check.tensor("v", args.v, args.k.dtype, {tokens, kv_heads, kAny});
  check.tensor("k_cache", args.k_cache, DTypes(args.k.dtype) | DType::float8_e4m3,
               {kAny, kAny, kv_heads, args.k.shape[2]});
  check.tensor("v_cache", args.v_cache, args.k_cache.dtype,
               {args.k_cache.shape[0], args.k_cache.shape[1], kv_heads, args.v.shape[2]});
  check.tensor("slots", args.slots, kIndices, {tokens});
  check.optional("v_weight", args.v_weight, args.k.dtype, {args.v.shape[2]});
  check.cache_scale("k_scale", args.k_scale, kv_heads);
  check.cache_scale("v_scale", args.v_scale, kv_heads);
}

}  // namespace

void check_op(const Context& context, const RopeArgs& args) {
  const bool writes =
      args.v || args.k_cache || args.v_cache || args.slots || args.v_weight || args.k_scale || args.v_scale;
  const bool rotates = args.q || args.positions || args.cos_sin || !writes;
  const Check check(rotates ? "rope" : "write_cache", context.device());
  if (rotates) check_rotation(check, args);
  if (writes) check_cache_write(check, args);
  const Tensor& first = rotates ? args.q : args.k;
  check.optional("q_weight", args.q_weight, first.dtype, {first.shape[2]});
  check.optional("k_weight", args.k_weight, first.dtype, {first.shape[2]});
  check.norm(args.eps, args.offset, args.q_weight || args.k_weight || args.v_weight);
  if (rotates) check.writes("q"), check.writes("k");
  check.writes("k_cache"), check.writes("v_cache");
}

void rope(Context& context, const RopeArgs& args) {
  check_op(context, args);
  if (tokens_of(args)) kKernels.run(context, args);
}

}  // namespace wootz
