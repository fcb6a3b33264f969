#pragma once

#include "core/isa.h"
#include "wootz/norm.h"

namespace wootz {

void check_op(const Context& context, const RmsNormArgs& args);

void cuda_rms_norm(Context& context, const RmsNormArgs& args);

/// One token's results, rounded but as floats.
template <Isa>
void simd_rms_norm(const RmsNormArgs& args, int64_t token, float* values);

}  // namespace wootz
