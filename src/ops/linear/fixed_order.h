// The batch-invariant order of summation that the streaming and the tiled kernel share on Hopper.
//
// `mma.sync` and `wgmma` give the same bits for the same 16 columns of 16-bit values. So both kernels cut K into the
// same parts, sum each from its beginning to its end, and add them up in their order.
#pragma once

#include <algorithm>

#include "ops/linear/geometry.h"
#include "wootz/context.h"

namespace wootz {

/// The other weights always take the tiled kernel, which is as fast for them.
inline bool streams_when_invariant(const WeightSpec& spec) {
  return spec.format == WeightFormat::nvfp4 || (!is_fp8(spec) && spec.n < 5000);
}

/// Many tokens pay for each part, unless the weight has so few rows that it hardly counts.
inline int most_fixed_parts(const WeightSpec& spec) { return spec.n <= 512 ? 8 : 4; }

/// Few tokens need enough to give most schedulers a warp, or for 16-bit weights half of them.
inline int fixed_parts(const WeightSpec& spec, const DeviceInfo& device) {
  if (!(device.features & feature::clusters)) return 1;
  const bool packed = spec.format == WeightFormat::nvfp4;
  const int64_t warps = device.sms * (packed ? 35 : 19) / 10;
  const int64_t most = std::min({int64_t{most_fixed_parts(spec)}, device.sms, chunks_of(spec) / 4});
  // Warps that share a ring must have parts of one length.
  auto even = [&](int parts) { return !packed || chunks_of(spec) % (parts * grain_of(packed)) == 0; };
  int parts = 1;
  while (2 * parts <= most && even(2 * parts) && parts * strips_of(spec) < warps) parts *= 2;
  return parts;
}

}  // namespace wootz
