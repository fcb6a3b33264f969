#include "core/check.h"
#include "core/parallel.h"
#include "core/table.h"
#include "ops/permute/kernels.h"

namespace wootz {
namespace {

void cpu_permute_columns(Context& context, const PermuteColumnsArgs& args) {
  with_float_type(args.x.dtype, [&]<class T>() { run_job(context, PermuteJob<T>(args)); });
}

const Table<PermuteColumnsArgs> kKernels("permute_cols",
                                         {{"cuda_permute_cols", feature::cuda, WOOTZ_IF_CUDA(cuda_permute_columns)},
                                          {"cpu_permute_cols", feature::cpu, cpu_permute_columns}});

}  // namespace

void permute_columns(Context& context, const PermuteColumnsArgs& args) {
  const Check check("permute_cols", context.device());
  check.tensor("x", args.x, kFloats, {kAny, kAny});
  check.tensor("columns", args.columns, kIndices, {kAny});
  check.tensor("out", args.out, args.x.dtype, {args.x.shape[0], args.columns.shape[0]});
  check.writes("out");
  kKernels.run(context, args);
}

}  // namespace wootz
