// Bound by memory. A warp has a row.

#include "device/launch.cuh"
#include "device/pdl.cuh"
#include "device/vector.cuh"
#include "ops/cache/kernels.h"

namespace wootz {
namespace {

constexpr int kWarps = 8;

template <class V, class Cached>
__global__ void gather_kernel(const __grid_constant__ Gather<typename V::Value, Cached> gather, Divisor heads,
                              unsigned rows, int64_t dim) {
  const unsigned row = blockIdx.x * kWarps + warp_index();
  pdl::release_and_wait();
  if (row >= rows) return;
  const int token = row / heads, head = row % heads;
  const Cached* from = gather.source(token, head);
  const float scale = from ? gather.scale[head] : 0;
  for (int64_t column = lane_index() * V::kCount; column < dim; column += kWarp * V::kCount) {
    const auto stored = V::template Of<Cached>::load(from, column, from ? dim : 0);
    V values;
    for (int i = 0; i < V::kCount; ++i) values[i] = typename V::Value(float(stored[i]) * scale);
    values.store(gather.out.row(token, head), column, dim);
  }
}

}  // namespace

void cuda_gather_cache(Context& context, const GatherCacheArgs& args) {
  const int64_t heads = args.out.shape[1], rows = args.out.shape[0] * heads, dim = args.out.shape[2];
  auto launch_for = [&]<class V>() {
    using T = typename V::Value;
    with_cached_type<T>(args.cache, [&]<class Cached>() {
      launch<gather_kernel<V, Cached>>(context, {.blocks = ceil_div(rows, kWarps), .threads = kWarps * kWarp},
                                       Gather<T, Cached>(args), Divisor(heads), static_cast<unsigned>(rows), dim);
    });
  };
  with_vector_type(launch_for, dim, args.out, args.cache);
}

}  // namespace wootz
