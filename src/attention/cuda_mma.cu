#include "attention/kernels.h"
#include "attention/mma_kernel.cuh"

namespace wootz {

void cuda_attention(Context& context, const Attention& a, const Pass& pass) {
  with_padded_dims(a,
                   [&]<int kDim, int kValueDim>() { launch_mma_pass<Order::free, kDim, kValueDim>(context, a, pass); });
}

}  // namespace wootz
