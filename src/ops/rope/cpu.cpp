#include "core/check.h"
#include "ops/rope/kernels.h"

namespace wootz {

void cpu_rope(Context&, const RopeArgs& args) {
  const Check check("rope", Device::cpu());
  for (int64_t token = 0; args.positions && token < tokens_of(args); ++token) {
    const int64_t position = Indices(args.positions)[token];
    check.that(position >= 0 && position < args.cos_sin.shape[0], "positions has ", position, " for token ", token,
               ", expected a row of cos_sin, from 0 to ", args.cos_sin.shape[0] - 1);
  }
  with_rope_params(args, [&](const auto& params) {
    for (int64_t token = 0; token < tokens_of(args); ++token) {
      for (int head = 0; head < params.heads(); ++head)
        params.process(token, head, 0, 1, [](float sum) { return sum; });
    }
  });
}

}  // namespace wootz
