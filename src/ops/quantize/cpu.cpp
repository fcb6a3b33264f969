#include "core/parallel.h"
#include "ops/quantize/kernels.h"

namespace wootz {

void cpu_quantize_nvfp4(Context& context, const QuantizeNvfp4Args& args) {
  with_float_type(args.x.dtype, [&]<class T>() { run_job(context, QuantizeNvfp4Job<T>(args)); });
}

}  // namespace wootz
