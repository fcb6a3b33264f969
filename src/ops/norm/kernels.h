#pragma once

#include "wootz/norm.h"

namespace wootz {

void check_op(const Context& context, const RmsNormArgs& args);

void cuda_rms_norm(Context& context, const RmsNormArgs& args);

}  // namespace wootz
