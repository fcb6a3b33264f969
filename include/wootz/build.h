#pragma once

#include <string>
#include <vector>

#include "wootz/context.h"

namespace wootz {

WOOTZ_API const char* version();

/// A digest of the sources, the targets and the versions of the CUDA compiler and CUTLASS.
WOOTZ_API const char* build_id();

/// The CUDA compiler's version. Empty in a build for the CPU alone.
WOOTZ_API const char* cuda_version();

/// The GPU code in this build, in nvcc's names: "sm_80 compute_80 sm_90a". Empty in a build for the CPU alone.
WOOTZ_API const char* cuda_targets();

/// What a card of this `DeviceInfo::arch` would be to this build. It need not be present, and has 0 for its `sms`.
WOOTZ_API DeviceInfo describe_card(int64_t arch);

/// A row of an op's kernel table.
struct KernelInfo {
  const char* op;
  const char* name;
  const char* takes;  ///< In words, the arguments that it accepts.
  bool unproven;      ///< It has never run on hardware, and is not chosen until a `Record` says that it passed.
};

/// The kernels that `device` can run. An op uses the first of its own that takes the arguments, unless a
/// `Record` says otherwise.
WOOTZ_API std::vector<KernelInfo> usable_kernels(const DeviceInfo& device);

}  // namespace wootz
