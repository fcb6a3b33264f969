#pragma once

#include "wootz/norm.h"

namespace wootz {

void cuda_rms_norm(Context& context, const RmsNormArgs& args);

}  // namespace wootz
