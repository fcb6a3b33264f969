#include "device/launch.cuh"
#include "ops/permute/kernels.h"

namespace wootz {

void cuda_permute_columns(Context& context, const PermuteColumnsArgs& args) {
  with_float_type(args.x.dtype, [&]<class T>() { launch_job(context, PermuteJob<T>(args)); });
}

}  // namespace wootz
