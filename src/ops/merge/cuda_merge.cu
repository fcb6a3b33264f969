// Bound by memory. Half a warp has a row, which at 128 values is one load from each side for a lane.

#include "core/divisor.h"
#include "device/launch.cuh"
#include "device/pdl.cuh"
#include "device/vector.cuh"
#include "ops/merge/kernels.h"

namespace wootz {
namespace {

constexpr int kThreads = 256, kRowLanes = 16, kRows = kThreads / kRowLanes;

template <class V>
__global__ void merge_states_kernel(const __grid_constant__ States<typename V::Value> s, Divisor heads, unsigned rows,
                                    int64_t dim) {
  const unsigned row = blockIdx.x * kRows + threadIdx.x / kRowLanes, lane = threadIdx.x % kRowLanes;
  const int token = min(row, rows - 1) / heads, head = min(row, rows - 1) % heads;
  pdl::release_and_wait();
  const typename States<typename V::Value>::Mix mix(s, token, head);
  for (int64_t column = lane * V::kCount; row < rows && column < dim; column += kRowLanes * V::kCount) {
    V a = V::load(s.a.row(token, head), column, dim);
    const V b = V::load(s.b.row(token, head), column, dim);
    for (int i = 0; i < V::kCount; ++i) a[i] = mix(a[i], b[i]);
    a.store(s.out.row(token, head), column, dim);
  }
  __syncwarp();  // This may overwrite what the other lanes read.
  if (s.lse && row < rows && lane == 0) s.lse.row(head)[token] = mix.lse;
}

}  // namespace

void cuda_merge_states(Context& context, const MergeStatesArgs& args) {
  const int64_t heads = args.a.shape[1], rows = args.a.shape[0] * heads, dim = args.a.shape[2];
  auto launch_for = [&]<class V>() {
    launch<merge_states_kernel<V>>(context, {.blocks = ceil_div(rows, kRows), .threads = kThreads},
                                   States<typename V::Value>(args), Divisor(heads), static_cast<unsigned>(rows), dim);
  };
  with_vector_type(launch_for, dim, args.a, args.b, args.out);
}

}  // namespace wootz
