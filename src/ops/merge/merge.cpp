#include "ops/merge/kernels.h"

#include "core/check.h"
#include "core/parallel.h"
#include "core/table.h"

namespace wootz {
namespace {

void cpu_merge_states(Context& context, const MergeStatesArgs& args) {
  const int64_t heads = args.a.shape[1], dim = args.a.shape[2];
  with_float_type(args.a.dtype, [&]<class T>() {
    const States<T> s(args);
    parallel_for(context, args.a.shape[0] * heads, args.a.elements(), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t token = row / heads, head = row % heads;
        const typename States<T>::Mix mix(s, token, head);
        for (int64_t i = 0; i < dim; ++i) {
          s.out.row(token, head)[i] = mix(s.a.row(token, head)[i], s.b.row(token, head)[i]);
        }
        if (s.lse) s.lse.row(head)[token] = mix.lse;
      }
    });
  });
}

const Table<MergeStatesArgs> kKernels("merge_attn_states",
                                      {{"cuda_merge_states", feature::cuda, WOOTZ_IF_CUDA(cuda_merge_states)},
                                       {"cpu_merge_states", feature::cpu, cpu_merge_states}});

}  // namespace

void merge_attn_states(Context& context, const MergeStatesArgs& args) {
  const Check check("merge_attn_states", context.device());
  check.tensor("a", args.a, kFloats, {kAny, kAny, kAny});
  const int64_t tokens = args.a.shape[0], heads = args.a.shape[1], dim = args.a.shape[2];
  check.that(tokens * heads <= INT32_MAX, "a has ", tokens * heads, " heads in all, expected under 2^31");
  check.tensor("b", args.b, args.a.dtype, {tokens, heads, dim});
  check.tensor("a_lse", args.a_lse, DType::float32, {heads, tokens});
  check.tensor("b_lse", args.b_lse, DType::float32, {heads, tokens});
  check.tensor("out", args.out, args.a.dtype, {tokens, heads, dim});
  check.optional("lse", args.lse, DType::float32, {heads, tokens});
  check.writes("out", {"a", "b"}), check.writes("lse", {"a_lse", "b_lse"});
  if (tokens && heads) kKernels.run(context, args);
}

}  // namespace wootz
