#include <algorithm>

#include "core/check.h"
#include "core/parallel.h"
#include "core/table.h"
#include "ops/lora/kernels.h"

namespace wootz {
namespace {

template <class T>
void adapt(T* y, const T* x, const LoraSlice& slice, int64_t adapter) {
  const View<const T, 3> a(slice.a), b(slice.b);
  T shrunk[kMaxLoraRank];
  for (int64_t i = 0; i < rank_of(slice); ++i) shrunk[i] = T(dot<16>(a.row(adapter, i), x, slice.a.shape[2]));
  for (int64_t i = 0; i < width_of(slice); ++i)
    y[i] = T(float(y[i]) + dot<16>(b.row(adapter, i), shrunk, rank_of(slice)));
}

void cpu_lora(Context& context, const LoraArgs& args) {
  const int64_t work = (args.x.elements() + args.y.elements()) * rank_of(args.slices[0]);
  with_float_type(args.x.dtype, [&]<class T>() {
    parallel_for(context, args.x.shape[0], work, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        const int64_t adapter = Indices(args.ids)[token];
        if (adapter < 0 || adapter >= args.slices[0].a.shape[0]) continue;
        T* y = View<T>(args.y).row(token);
        for (const LoraSlice& slice : slices_of(args)) {
          if (rank_of(slice)) adapt(y, View<const T>(args.x).row(token), slice, adapter);
          y += width_of(slice);
        }
      }
    });
  });
}

const Table<LoraArgs> kKernels("lora", {{"cuda_lora", feature::cuda, WOOTZ_IF_CUDA(cuda_lora)},
                                        {"cpu_lora", feature::cpu, cpu_lora}});

void check_args(const Check& check, const LoraArgs& args) {
  check.tensor("x", args.x, check.matrix_dtypes(), {kAny, kAny});
  check.that(args.slices && args.slice_count > 0, "slices is empty, expected at least one");
  const int64_t tokens = args.x.shape[0];
  int64_t width = 0;
  for (const LoraSlice& slice : slices_of(args)) {
    const int64_t adapters = args.slices[0].a.shape[0];
    check.tensor("a", slice.a, args.x.dtype, {adapters, kAny, args.x.shape[1]});
    check.that(rank_of(slice) <= kMaxLoraRank, "a has rank ", rank_of(slice), ", expected at most ", kMaxLoraRank);
    check.tensor("b", slice.b, args.x.dtype, {adapters, kAny, rank_of(slice)});
    width += width_of(slice);
  }
  check.tensor("y", args.y, args.x.dtype, {tokens, width});
  check.tensor("ids", args.ids, kIndices, {tokens});
  check.writes("y");
}

int64_t bytes_needed(const Context& context, const LoraArgs& args) {
  if (!context.device().is_cuda()) return 0;
  int64_t ranks = 0;
  for (const LoraSlice& slice : slices_of(args)) ranks += rank_of(slice);
  const int64_t tokens = args.x.shape[0];
  return std::max(tokens, std::min(tokens, kLoraSplitTokens) * lora_splits(args)) * ranks * int64_t{sizeof(float)};
}

}  // namespace

int64_t workspace_size(const Context& context, const LoraArgs& args) {
  check_args(Check("lora", context.device()), args);
  return bytes_needed(context, args);
}

void lora(Context& context, const LoraArgs& args) {
  const Check check("lora", context.device());
  check_args(check, args);
  check.workspace(args.workspace, bytes_needed(context, args));
  if (args.y.elements() && args.x.elements()) kKernels.run(context, args);
}

}  // namespace wootz
