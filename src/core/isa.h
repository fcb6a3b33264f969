// The step from a CPU's features to the code that was compiled for them.
#pragma once

#include "wootz/context.h"

namespace wootz {

/// The baseline is SSE2, or NEON on Arm. cmake/simd.cmake has the compiler's flags for the others.
enum class Isa { baseline, avx2, avx512, avx512_bf16 };

/// Calls `body.operator()<kIsa>()` with the best that the device has.
template <class Body>
void with_isa([[maybe_unused]] const DeviceInfo& device, Body&& body) {
#ifdef __x86_64__
  if (device.features & feature::avx2) {
    if (!(device.features & feature::avx512)) return body.template operator()<Isa::avx2>();
    if (!(device.features & feature::avx512_bf16)) return body.template operator()<Isa::avx512>();
    return body.template operator()<Isa::avx512_bf16>();
  }
#endif
  body.template operator()<Isa::baseline>();
}

}  // namespace wootz
