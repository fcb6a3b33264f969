#include "gemm/sm90/kernel.cuh"

namespace wootz {

template void launch_sm90_gemm<Fp8>(Context&, const LinearArgs&, const Sm90Config&);
template void launch_sm90_gemm<Fp8Block>(Context&, const LinearArgs&, const Sm90Config&);

}  // namespace wootz
