#include "gemm/sm90/kernel.cuh"

namespace wootz {

template void launch_sm90_gemm<Int4<32, true>>(Context&, const LinearArgs&, const Sm90Config&);
template void launch_sm90_gemm<Int4<32, false>>(Context&, const LinearArgs&, const Sm90Config&);

}  // namespace wootz
