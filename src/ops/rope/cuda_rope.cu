// When decoding this is bound by latency, so a head gets a block, with a thread for each value.

#include "core/launch.cuh"
#include "device/pdl.cuh"
#include "device/reduce.cuh"
#include "ops/rope/kernels.h"

namespace wootz {
namespace {

constexpr int kMaxThreads = 256;

template <class T>
__global__ void __launch_bounds__(kMaxThreads) rope_kernel(const __grid_constant__ RopeParams<T> params) {
  const unsigned token = blockIdx.x / params.heads, head = blockIdx.x % params.heads;
  pdl::release_and_wait();
  params.process(token, head, threadIdx.x, blockDim.x, [](float part) { return block_reduce(part, Sum{}); });
}

}  // namespace

void cuda_rope(Context& context, const RopeArgs& args) {
  with_float_type(args.q.dtype, [&]<class T>() {
    const RopeParams<T> params(args);
    const int threads = std::min(round_up(params.dim, kWarp), kMaxThreads);
    launch<rope_kernel<T>>(context, {.blocks = args.q.shape[0] * params.heads, .threads = threads}, params);
  });
}

}  // namespace wootz
