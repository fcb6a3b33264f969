#pragma once

#include "ops/activation/functions.h"

namespace wootz {

void cuda_activate(Context& context, const ActivationArgs& args);
void cpu_activate(Context& context, const ActivationArgs& args);

inline int64_t result_width(const ActivationArgs& args) {
  return args.x.shape[1] / (inputs_of(args.activation) == Inputs::one ? 1 : 2);
}

}  // namespace wootz
