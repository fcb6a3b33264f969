#pragma once

#include "wootz/sample.h"

namespace wootz {

void cuda_sample(Context& context, const SampleArgs& args);
void cpu_sample(Context& context, const SampleArgs& args);

}  // namespace wootz
