#include "attention/kernels.h"
#include "attention/mma_kernel.cuh"

namespace wootz {

void cuda_mla(Context& context, const Attention& a, const Pass& pass) {
  launch_mma_pass<Order::free, kLatentDim + kRopeDim, kLatentDim>(context, a, pass);
}

void cuda_invariant_mla(Context& context, const Attention& a, const Pass& pass) {
  launch_mma_pass<Order::fixed, kLatentDim + kRopeDim, kLatentDim>(context, a, pass);
}

}  // namespace wootz
