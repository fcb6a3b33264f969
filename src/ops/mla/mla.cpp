#include "wootz/mla.h"

#include "attention/kernels.h"
#include "core/table.h"
#include "wootz/rope.h"

namespace wootz {
namespace {

bool full_width(const Attention& a) {
  return in_eights(a) && a.value_dim() == kLatentDim && a.dim() == kLatentDim + kRopeDim;
}

bool many_rows(const Attention& a) { return full_width(a) && has_many_rows(a, passes_of(a).front()); }

const Table<Attention> kKernels(
    "mla_attention",
    {{"sm90a_mla", feature::wgmma, WOOTZ_IF_SM90A(each_pass<sm90a_mla>), many_rows,
      "aligned rows of 512 + 64 values, and over 16 heads times queries (32 in FP8)", kVaries},
     {"cuda_mla", feature::cuda, WOOTZ_IF_CUDA(each_pass<cuda_mla>), full_width, "aligned rows of 512 + 64 values",
      kVaries, kTransformsScores},
     {"cuda_invariant_mla", feature::cuda, WOOTZ_IF_CUDA(each_pass<cuda_invariant_mla>), full_width,
      "aligned rows of 512 + 64 values", 0, kTakesAllOptions},
     {"cuda_scalar_mla", feature::cuda, WOOTZ_IF_CUDA(cuda_scalar_attention), nullptr, "any", 0, kTakesAllOptions},
     {"cpu_mla", feature::cpu, cpu_attention, nullptr, "any", 0, kTakesAllOptions}},
    nullptr, kAttentionOptions<Attention>);

/// Some columns of each row, as one head.
Tensor one_head(Tensor rows, int64_t first, int64_t width) {
  const int64_t last = rows.dims++ - 1;
  if (rows.data) rows.data = data_of<char>(rows) + first * size_of(rows.dtype);
  rows.shape[last] = 1, rows.shape[last + 1] = width;
  rows.strides[last] = 0, rows.strides[last + 1] = 1;
  return rows;
}

Attention checked(const Check& check, const MlaAttentionArgs& args) {
  check.tensor("q", args.q, check.matrix_dtypes(), {kAny, kAny, kAny});
  check.tensor("q_rope", args.q_rope, args.q.dtype, {args.q.shape[0], args.q.shape[1], kAny});
  const int64_t latent = args.q.shape[2], dim = latent + args.q_rope.shape[2];
  check.that(latent > 0 && latent <= kLatentDim && dim <= kLatentDim + kRopeDim, "q has heads of ", latent, " + ",
             dim - latent, " values, expected 1 to ", kLatentDim, " and at most ", kLatentDim + kRopeDim, " in all");
  check.tensor("cache", args.cache, DTypes(args.q.dtype) | DType::float8_e4m3, {kAny, kAny, dim});
  check.cache_scale("cache_scale", args.cache_scale, 1);
  Attention a(args);
  a.q_rope = args.q_rope, a.k_scale = a.v_scale = args.cache_scale;
  a.k_cache = one_head(args.cache, 0, dim), a.v_cache = one_head(args.cache, 0, latent);
  check_inputs(check, a);
  return a;
}

}  // namespace

int64_t workspace_size(const Context& context, const MlaAttentionArgs& args) {
  return workspace_bytes(checked(Check("mla_attention", context.device()), args), context.info());
}

void mla_attention(Context& context, const MlaAttentionArgs& args) {
  const Check check("mla_attention", context.device());
  const Attention a = checked(check, args);
  if (check_outputs(check, a, context.info())) kKernels.run(context, a);
}

void mla_rope(Context& context, const MlaRopeArgs& args) {
  const Check check("mla_rope", context.device());
  check.tensor("q_rope", args.q_rope, kFloats, {kAny, kAny, kAny});
  const DType dtype = args.q_rope.dtype;
  const int64_t tokens = args.q_rope.shape[0], rope_dim = args.q_rope.shape[2];
  check.tensor("latent", args.latent, dtype, {tokens, kAny});
  const int64_t latent = args.latent.shape[1];
  check.tensor("k_rope", args.k_rope, dtype, {tokens, rope_dim});
  check.tensor("cache", args.cache, DTypes(dtype) | DType::float8_e4m3, {kAny, kAny, latent + rope_dim});
  check.optional("weight", args.weight, dtype, {latent});
  check.cache_scale("cache_scale", args.cache_scale, 1);
  rope(context, {.positions = args.positions,
                 .q = args.q_rope,
                 .k = one_head(args.k_rope, 0, rope_dim),
                 .cos_sin = args.cos_sin,
                 .interleaved = args.interleaved,
                 .v = one_head(args.latent, 0, latent),
                 .k_cache = one_head(args.cache, latent, rope_dim),
                 .v_cache = one_head(args.cache, 0, latent),
                 .slots = args.slots,
                 .eps = args.eps,
                 .v_weight = args.weight,
                 .k_scale = args.cache_scale,
                 .v_scale = args.cache_scale});
}

}  // namespace wootz
