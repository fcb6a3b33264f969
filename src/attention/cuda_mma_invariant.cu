#include "attention/kernels.h"
#include "attention/mma_kernel.cuh"

namespace wootz {

void cuda_invariant_attention_pass(Context& context, const Attention& a, const Pass& pass) {
  with_padded_dims(
      a, [&]<int kDim, int kValueDim>() { launch_mma_pass<Order::fixed, kDim, kValueDim>(context, a, pass); });
}

void cuda_invariant_attention(Context& context, const Attention& a) {
  for (const Pass& pass : passes_of(a)) cuda_invariant_attention_pass(context, a, pass);
}

}  // namespace wootz
