#include "gemm/sm90/kernel.cuh"

namespace wootz {

template void launch_sm90_gemm<Mxfp4>(Context&, const LinearArgs&, const Sm90Config&);

}  // namespace wootz
