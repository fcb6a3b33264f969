#pragma once

#include "gemm/kernels.h"

namespace wootz {

/// For tests of the choice among them.
const Table<LinearArgs>& linear_kernels();

/// The checks of `linear`, for one weight and no all-reduce.
void check_op(const Context& context, const LinearArgs& args);

}  // namespace wootz
