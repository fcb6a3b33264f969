// When decoding this is bound by latency, so a head gets a block, with a thread for each value.

#include "device/launch.cuh"
#include "device/pdl.cuh"
#include "device/reduce.cuh"
#include "ops/rope/kernels.h"

namespace wootz {
namespace {

constexpr int kMaxThreads = 256;

template <class Params>
__global__ void __launch_bounds__(kMaxThreads) rope_kernel(const __grid_constant__ Params params, Divisor heads) {
  const int token = blockIdx.x / heads, head = blockIdx.x % heads;
  pdl::release_and_wait();
  params.process(token, head, threadIdx.x, blockDim.x, [](float part) { return block_reduce(part, Sum{}); });
}

}  // namespace

void cuda_rope(Context& context, const RopeArgs& args) {
  with_rope_params(args, [&]<class Params>(const Params& params) {
    const int threads =
        clamp(round_up(std::max({params.q.dim, params.k.dim, params.v.dim}), kWarp), kWarp, kMaxThreads);
    launch<rope_kernel<Params>>(context, {.blocks = tokens_of(args) * params.heads(), .threads = threads}, params,
                                Divisor(std::max(params.heads(), 1)));
  });
}

}  // namespace wootz
