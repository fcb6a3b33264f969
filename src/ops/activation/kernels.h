#pragma once

#include "wootz/activation.h"

namespace wootz {

void cuda_silu_and_mul(Context& context, const ActivationArgs& args);
void cpu_silu_and_mul(Context& context, const ActivationArgs& args);

}  // namespace wootz
