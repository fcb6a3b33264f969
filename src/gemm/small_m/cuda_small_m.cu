#include "core/cublas.h"
#include "gemm/kernels.h"
#include "gemm/small_m/kernel.cuh"

namespace wootz {

void cuda_linear(Context& context, const LinearArgs& args) {
  DeviceInfo device = context.info();
  device.features &= ~(feature::clusters | feature::bulk_copy);
  run_small_m<CpAsyncProducer>(context, args, device);
}

void cublas_linear(Context& context, const LinearArgs& args) {
  if (!cublas::multiply(context, args.out, args.x, args.weight, args.bias)) cuda_linear(context, args);
}

}  // namespace wootz
