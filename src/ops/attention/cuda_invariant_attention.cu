#include "ops/attention/kernels.h"
#include "ops/attention/mma_kernel.cuh"

namespace wootz {

void cuda_invariant_attention(Context& context, const Attention& a) {
  with_padded_dims(a, [&]<int kDim, int kValueDim>() {
    for (const Pass& pass : passes_of(a)) launch_mma_pass<Order::in_runs, kDim, kValueDim>(context, a, pass);
  });
}

}  // namespace wootz
