#pragma once

#include <string>
#include <vector>

#include "wootz/context.h"

namespace wootz {

WOOTZ_API const char* version();

/// The CUDA compiler's version. Empty in a build for the CPU alone.
WOOTZ_API const char* cuda_version();

/// The GPU code in this build, in nvcc's names: "sm_80 compute_80 sm_90a". Empty in a build for the CPU alone.
WOOTZ_API const char* cuda_targets();

/// A row of an op's kernel table.
struct KernelInfo {
  const char* op;
  const char* name;
  const char* takes;  ///< In words, the arguments that it accepts.
};

/// The kernels that `device` can run. An op uses the first of its own that takes the arguments.
WOOTZ_API std::vector<KernelInfo> usable_kernels(const DeviceInfo& device);

}  // namespace wootz
