#pragma once

#include "gemm/kernels.h"

namespace wootz {

/// For tests of the choice among them.
const Table<LinearArgs>& linear_kernels();

}  // namespace wootz
