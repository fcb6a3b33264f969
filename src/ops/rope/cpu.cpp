#include "ops/rope/kernels.h"

namespace wootz {

void cpu_rope(Context&, const RopeArgs& args) {
  with_rope_params(args, [&](const auto& params) {
    for (int64_t token = 0; token < tokens_of(args); ++token) {
      for (int head = 0; head < params.heads(); ++head)
        params.process(token, head, 0, 1, [](float sum) { return sum; });
    }
  });
}

}  // namespace wootz
