#include "core/job.cuh"
#include "ops/quantize/kernels.h"

namespace wootz {

void cuda_quantize_nvfp4(Context& context, const QuantizeNvfp4Args& args) {
  with_float_type(args.x.dtype, [&]<class T>() { launch_job(context, QuantizeNvfp4Job<T>(args)); });
}

}  // namespace wootz
