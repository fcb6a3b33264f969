#include "device/launch.cuh"
#include "ops/pack/kernels.h"

namespace wootz {

void cuda_pack(Context& context, const PackArgs& args) {
  with_job(args, [&](const auto& job) { launch_job(context, job); });
}

void cuda_dequantize(Context& context, const DequantizeArgs& args) {
  with_job(args, [&](const auto& job) { launch_job(context, job); });
}

}  // namespace wootz
