// What host code needs of the CUDA runtime. cuda_runtime.cu implements it, or no_cuda.cpp in a build for the CPU.
#pragma once

#include "wootz/context.h"

namespace wootz {

/// Those of `features_of` for this build, as its compiler and this machine's libraries amend them.
Features usable_features(int64_t arch);

DeviceInfo query_gpu(int index);

/// For tests of kernels' launch order. Lets the next kernel start, sleeps, and only then copies each of `from` to its
/// place in `to`, so a kernel that reads an input before its PDL wait sees the old bytes.
void late_copy(Context& context, const std::vector<Tensor>& to, const std::vector<Tensor>& from);

}  // namespace wootz
