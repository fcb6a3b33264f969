#include "core/view.h"
#include "ops/activation/functions.h"
#include "ops/activation/kernels.h"

namespace wootz {

void cpu_silu_and_mul(Context&, const ActivationArgs& args) {
  with_float_type(args.x.dtype, [&]<class T>() {
    const int64_t width = args.out.shape[1];
    for (int64_t token = 0; token < args.out.shape[0]; ++token) {
      const T* x = View<const T>(args.x).row(token);
      T* out = View<T>(args.out).row(token);
      for (int64_t i = 0; i < width; ++i) out[i] = silu_and_mul(x[i], x[width + i]);
    }
  });
}

}  // namespace wootz
