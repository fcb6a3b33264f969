#include "ops/linear/kernels.h"
#include "ops/linear/streaming/async_feed.cuh"
#include "ops/linear/streaming/kernel.cuh"

namespace wootz {

void cuda_linear(Context& context, const LinearArgs& args) {
  DeviceInfo device = context.info();
  device.features &= ~feature::clusters;
  run_streaming<AsyncFeed>(context, args, device);
}

}  // namespace wootz
