#include "core/common.h"
#include "core/runtime.h"

namespace wootz {
namespace {

[[noreturn]] void no_cuda() {
  fail(Error::Kind::unsupported, "this build of Wootz is for the CPU alone: reinstall it with nvcc on the PATH");
}

}  // namespace

Features usable_features(int64_t) { return 0; }

DeviceInfo query_gpu(int) { no_cuda(); }

void late_copy(Context&, const std::vector<Tensor>&, const std::vector<Tensor>&) { no_cuda(); }

void fence(Context&) {}

}  // namespace wootz
