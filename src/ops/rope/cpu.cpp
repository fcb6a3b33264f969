#include "ops/rope/kernels.h"

namespace wootz {

void cpu_rope(Context&, const RopeArgs& args) {
  with_float_type(args.q.dtype, [&]<class T>() {
    const RopeParams<T> params(args);
    for (int64_t token = 0; token < args.q.shape[0]; ++token) {
      for (int head = 0; head < params.heads; ++head) params.process(token, head, 0, 1, [](float sum) { return sum; });
    }
  });
}

}  // namespace wootz
