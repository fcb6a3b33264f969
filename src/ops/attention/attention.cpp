#include "attention/kernels.h"
#include "core/table.h"
#include "ops/attention/checks.h"
#include "wootz/quantize.h"

namespace wootz {
namespace {

constexpr int64_t kMaxDim = 512;

bool prefills(const Attention& a) { return in_eights(a) && !passes_of(a).front().balanced; }

/// For a kernel that cannot write FP8. Its results wait at the end of the workspace.
template <auto kKernel>
void then_quantize(Context& context, const Attention& a) {
  if (!a.out_scale) return kKernel(context, a);
  Attention wide = a;
  char* end = data_of<char>(a.workspace) + workspace_bytes(a, context.info());
  wide.out = Tensor::dense(end - unquantized_bytes(a), a.q.dtype, a.q.device, {a.tokens(), a.heads(), a.value_dim()});
  wide.out_scale = {};
  kKernel(context, wide);
  auto by_token = [&](Tensor heads) {
    heads.dims = 2, heads.shape[1] *= a.value_dim(), heads.strides[1] = 1;
    return heads;
  };
  quantize(context, {.out = by_token(a.out),
                     .x = by_token(wide.out),
                     .quantizer = {.format = Quantization::fp8_static, .scale = a.out_scale}});
}

const Table<Attention> kKernels(
    "attention",
    {{"sm90a_attention", feature::wgmma, WOOTZ_IF_SM90A(then_quantize<each_pass<sm90a_attention>>), prefills,
      "rows of aligned eights of values, and a request that may have over 8 queries", kVaries, kTransformsScores},
     {"cuda_attention", feature::cuda, WOOTZ_IF_CUDA(each_pass<cuda_attention>), in_eights,
      "rows of aligned eights of values", kVaries, kTransformsScores},
     {"sm90a_invariant_attention", feature::wgmma, WOOTZ_IF_SM90A(then_quantize<each_pass<sm90a_invariant_attention>>),
      prefills, "rows of aligned eights of values, and a request that may have over 8 queries", 0, kTakesAllOptions},
     {"cuda_invariant_attention", feature::cuda, WOOTZ_IF_CUDA(each_pass<cuda_invariant_attention>), in_eights,
      "rows of aligned eights of values", 0, kTakesAllOptions},
     {"cuda_scalar_attention", feature::cuda, WOOTZ_IF_CUDA(then_quantize<cuda_scalar_attention>), nullptr, "any", 0,
      kTakesAllOptions},
     {"cpu_attention", feature::cpu, then_quantize<cpu_attention>, nullptr, "any", 0, kTakesAllOptions}},
    nullptr, kAttentionOptions<Attention>);

const Table<AttentionPlanArgs> kPlanKernels("attention_plan",
                                            {{"cuda_attention_plan", feature::cuda, WOOTZ_IF_CUDA(cuda_attention_plan)},
                                             {"cpu_attention_plan", feature::cpu, cpu_attention_plan}});

Attention checked(const Check& check, const AttentionArgs& args) {
  const Attention a = attention_of(args);
  check.tensor("q", a.q, check.matrix_dtypes(), {kAny, kAny, kAny});
  check.tensor("k_cache", a.k_cache, DTypes(a.q.dtype) | DType::float8_e4m3, {kAny, kAny, kAny, a.q.shape[2]});
  check.tensor("v_cache", a.v_cache, a.k_cache.dtype, {a.k_cache.shape[0], a.k_cache.shape[1], a.kv_heads(), kAny});
  for (const auto& [name, dim] : {std::pair("q", a.dim()), std::pair("v_cache", a.value_dim())}) {
    check.that(dim > 0 && dim <= kMaxDim, name, " has heads of ", dim, " values, expected 1 to ", kMaxDim);
  }
  check.that(a.kv_heads() > 0 && a.heads() % a.kv_heads() == 0, "q has ", a.heads(),
             " heads, expected a multiple of k_cache's ", a.kv_heads());
  check.cache_scale("k_scale", a.k_scale, a.kv_heads());
  check.cache_scale("v_scale", a.v_scale, a.kv_heads());
  check_inputs(check, a);
  return a;
}

}  // namespace

Attention attention_of(const AttentionArgs& args) {
  Attention a(args);
  a.k_cache = args.k_cache, a.k_scale = args.k_scale, a.v_cache = args.v_cache, a.v_scale = args.v_scale;
  a.kv_starts = args.kv_starts, a.out_scale = args.out_scale;
  return a;
}

void check_op(const Context& context, const AttentionArgs& args) {
  const Check check("attention", context.device());
  check_outputs(check, checked(check, args), context.info());
}

int64_t workspace_size(const Context& context, const AttentionArgs& args) {
  return workspace_bytes(checked(Check("attention", context.device()), args), context.info());
}

void attention(Context& context, const AttentionArgs& args) {
  const Check check("attention", context.device());
  const Attention a = checked(check, args);
  if (check_outputs(check, a, context.info())) kKernels.run(context, a);
}

void attention_plan(Context& context, const AttentionPlanArgs& args) {
  const Check check("attention_plan", context.device());
  check_lengths(check, args.kv_lens, args.q_starts, kAny, args.window);
  check.tensor("plan", args.plan, DType::int64, {args.kv_lens.shape[0] + 1});
  check.writes("plan");
  kPlanKernels.run(context, args);
}

}  // namespace wootz
