#include "wootz/build.h"

#include "build_id.h"

namespace wootz {

const char* version() { return WOOTZ_VERSION; }

const char* build_id() { return WOOTZ_BUILD_ID; }

const char* cuda_version() { return WOOTZ_CUDA_VERSION; }

const char* cuda_targets() { return WOOTZ_CUDA_TARGETS; }

}  // namespace wootz
