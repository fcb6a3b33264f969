// Bound by latency. A block has a slice of one row's vocabulary. It tallies the history's tokens of that slice in
// shared memory, and then touches only their logits. So it needs no workspace, and no order among its threads.

#include "device/launch.cuh"
#include "device/pdl.cuh"
#include "ops/sample/penalties.h"

namespace wootz {
namespace {

constexpr int kThreads = 512, kSlice = 8192;

template <class T>
__global__ void __launch_bounds__(kThreads)
    penalize_kernel(View<T> logits, const __grid_constant__ Penalties p, unsigned slices) {
  __shared__ uint32_t tallies[kSlice];
  const int64_t row = blockIdx.x / slices, first = int64_t{blockIdx.x % slices} * kSlice;
  const int64_t end = min(first + kSlice, p.vocabulary);
  for (int i = threadIdx.x; i < kSlice; i += kThreads) tallies[i] = 0;
  __syncthreads();
  pdl::release_and_wait();

  p.for_each_token(row, threadIdx.x, kThreads, [&](int64_t token, bool in_prompt) {
    if (token < first || token >= end) return;
    in_prompt ? atomicOr(&tallies[token - first], kInPrompt) : atomicAdd(&tallies[token - first], 1);
  });
  __syncthreads();
  for (int i = threadIdx.x; i < end - first; i += kThreads) p.apply(row, tallies[i], logits.row(row)[first + i]);
}

}  // namespace

void cuda_penalize(Context& context, const PenalizeArgs& args) {
  const auto slices = static_cast<unsigned>(ceil_div(args.logits.shape[1], kSlice));
  with_float_type(args.logits.dtype, [&]<class T>() {
    launch<penalize_kernel<T>>(context, {.blocks = args.logits.shape[0] * slices, .threads = kThreads},
                               View<T>(args.logits), Penalties(args), slices);
  });
}

}  // namespace wootz
