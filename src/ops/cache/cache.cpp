#include "core/check.h"
#include "core/parallel.h"
#include "core/table.h"
#include "ops/cache/kernels.h"

namespace wootz {
namespace {

void cpu_gather_cache(Context& context, const GatherCacheArgs& args) {
  const int64_t heads = args.out.shape[1], dim = args.out.shape[2];
  with_float_type(args.out.dtype, [&]<class T>() {
    with_cached_type<T>(args.cache, [&]<class Cached>() {
      const Gather<T, Cached> gather(args);
      parallel_for(context, args.out.shape[0] * heads, args.out.elements(), [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          const int token = static_cast<int>(row / heads), head = static_cast<int>(row % heads);
          const Cached* from = gather.source(token, head);
          T* to = gather.out.row(token, head);
          for (int64_t i = 0; i < dim; ++i) to[i] = T(from ? float(from[i]) * gather.scale[head] : 0);
        }
      });
    });
  });
}

const Table<GatherCacheArgs> kKernels("gather_cache",
                                      {{"cuda_gather_cache", feature::cuda, WOOTZ_IF_CUDA(cuda_gather_cache)},
                                       {"cpu_gather_cache", feature::cpu, cpu_gather_cache}});

}  // namespace

void gather_cache(Context& context, const GatherCacheArgs& args) {
  const Check check("gather_cache", context.device());
  check.tensor("out", args.out, kFloats, {kAny, kAny, kAny});
  const int64_t heads = args.out.shape[1], rows = args.out.shape[0] * heads;
  check.that(rows <= kMaxPositions, "out has ", rows, " heads in all, expected under 2^30");
  check.tensor("cache", args.cache, DTypes(args.out.dtype) | DType::float8_e4m3,
               {kAny, kAny, heads, args.out.shape[2]});
  check.tensor("page_table", args.page_table, DType::int32, {kAny, kAny});
  check.tensor("starts", args.starts, DType::int32, {args.page_table.shape[0] + 1});
  check.optional("offsets", args.offsets, DType::int32, {args.page_table.shape[0]});
  check.cache_scale("scale", args.scale, heads);
  check.writes("out");
  if (args.out.elements()) kKernels.run(context, args);
}

}  // namespace wootz
