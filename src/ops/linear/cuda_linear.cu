#include "ops/linear/async_feed.cuh"
#include "ops/linear/kernels.h"

namespace wootz {

void cuda_linear(Context& context, const LinearArgs& args) {
  DeviceInfo device = context.info();
  device.features &= ~feature::clusters;
  run_streaming<AsyncFeed>(context, args, device);
}

}  // namespace wootz
