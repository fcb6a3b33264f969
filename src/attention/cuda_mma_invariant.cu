#include "attention/kernels.h"
#include "attention/mma_kernel.cuh"

namespace wootz {

void cuda_invariant_attention(Context& context, const Attention& a, const Pass& pass) {
  with_padded_dims(
      a, [&]<int kDim, int kValueDim>() { launch_mma_pass<Order::fixed, kDim, kValueDim>(context, a, pass); });
}

}  // namespace wootz
