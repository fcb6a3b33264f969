// Running sums over a batch's requests, by which blocks find their work.

#include "device/pdl.cuh"
#include "device/reduce.cuh"
#include "ops/attention/kernels.h"
#include "ops/attention/params.cuh"

namespace wootz {
namespace {

constexpr int kThreads = 256;

template <class Weigh>
WOOTZ_DEVICE void add_up(int64_t* sums, int count, Weigh weigh) {
  __shared__ int64_t of_warp[kThreads / kWarp];
  int64_t before = 0;
  for (int first = 0; first < count; first += kThreads) {
    const int request = first + threadIdx.x, warp = threadIdx.x / kWarp;
    const int64_t own = warp_scan<int64_t>(request < count ? weigh(request) : 0);
    if (lane_index() == kWarp - 1) of_warp[warp] = own;
    __syncthreads();
    for (int i = 0; i < kThreads / kWarp; before += of_warp[i++]) {
      if (i == warp && request < count) sums[request] = before + own;
    }
    __syncthreads();
  }
}

__global__ void sum_keys_kernel(const __grid_constant__ Batch batch, int64_t* sums) {
  pdl::release_and_wait();
  add_up(sums, batch.count() + 1, [&](int request) { return batch.decoded_keys(request); });
}

__global__ void queue_kernel(const __grid_constant__ Batch batch, const __grid_constant__ Schedule s, int64_t* sums) {
  pdl::release_and_wait();
  if (threadIdx.x == 0) *s.claimed = 0;
  for (int slot = threadIdx.x; slot < s.slots; slot += kThreads) s.parts[slot].count = 0;
  add_up(sums, s.requests, [&](int request) {
    const int queries = batch.tokens(request).size();
    return s.pass.queries.contains(queries) ? ceil_div(queries * s.group.value(), s.team.rows) : 0;
  });
}

constexpr Grid kGrid{.blocks = 1, .threads = kThreads};

}  // namespace

void prepare_pass(const Context& context, const Attention& a, const Schedule& schedule) {
  auto* sums = const_cast<int64_t*>(schedule.sums);  // They lie in the workspace.
  schedule.pass.balanced ? launch<sum_keys_kernel>(context, kGrid, Batch(a), sums)
                         : launch<queue_kernel>(context, kGrid, Batch(a), schedule, sums);
}

void cuda_attention_plan(Context& context, const AttentionPlanArgs& args) {
  launch<sum_keys_kernel>(context, kGrid, Batch(args), data_of<int64_t>(args.plan));
}

}  // namespace wootz
