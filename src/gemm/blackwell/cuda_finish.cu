#include "device/launch.cuh"
#include "gemm/blackwell/gemm.h"

namespace wootz::blackwell {

void cuda_finish(Context& context, const LinearArgs& args, const Tensor& sums) {
  launch_job(context, FinishJob(args, sums));
}

}  // namespace wootz::blackwell
