// cuBLASLt, found at run time, so that the library loads without it.
#pragma once

#include "wootz/context.h"

namespace wootz::cublas {

/// False too in a build that had no usable header for it.
bool available();

/// out = x weight^T + bias, for 16-bit matrices whose rows are aligned to 16 bytes. The bias is
/// optional. False, with nothing done, if cuBLASLt has no kernel for it.
bool multiply(Context& context, const Tensor& out, const Tensor& x, const Tensor& weight, const Tensor& bias);

}  // namespace wootz::cublas
