#include "core/job.cuh"
#include "ops/linear/blackwell/finish.h"
#include "ops/linear/blackwell/products.h"

namespace wootz::blackwell {

void cuda_finish(Context& context, const LinearArgs& args, const Tensor& sums) {
  launch_job(context, FinishJob(args, sums));
}

}  // namespace wootz::blackwell
