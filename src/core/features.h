// Which features a card has under a given build. Pure, so that tests can ask about cards that are absent.
#pragma once

#include <string_view>

#include "wootz/context.h"

namespace wootz {

/// The features of the code that the driver would load on card `arch` from a build for `targets` (as in
/// `cuda_targets()`). None if there is no such code.
Features features_of(int64_t arch, std::string_view targets);

DeviceInfo query_cpu();

}  // namespace wootz
