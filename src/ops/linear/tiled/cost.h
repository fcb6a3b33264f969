// The cost model that ranks the plans of the `wgmma` kernel.
#pragma once

#include "ops/linear/tiled/plan.h"

namespace wootz {

/// The clusters that run at once, with an SM to each block. They lie within groups of about 16 SMs, which differ from
/// card to card, and larger ones leave more of those unused.
int64_t places_for(int cluster, int64_t sms);

/// In cycles, with constants fitted to an H100's times for 1 to 4,096 tokens. Up to kWidthStep tokens it does not
/// depend on their number, and so neither does the order of summation.
double estimate(const TilePlan& plan, const TileShape& shape, const LinearArgs& args, const DeviceInfo& device);

}  // namespace wootz
