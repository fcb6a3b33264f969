#include "core/job.cuh"
#include "ops/linear/kernels.h"
#include "ops/linear/packing.h"

namespace wootz {

void cuda_pack(Context& context, const PackArgs& args) { launch_job(context, PackJob(args)); }

void cuda_dequantize(Context& context, const DequantizeArgs& args) {
  is_fp8(args.spec) ? launch_job(context, DequantizeFp8Job(args)) : launch_job(context, DequantizeJob(args));
}

}  // namespace wootz
