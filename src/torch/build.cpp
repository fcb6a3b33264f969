#include <functional>

#include "torch/binding.h"
#include "torch/json.h"

namespace wootz::binding {
namespace {

/// The build, a device and the kernels that it can run, as JSON.
std::string describe(const DeviceInfo& device) {
  const Record record = device.record ? *device.record : Record{};
  auto row = [&](const KernelInfo& kernel) {
    const auto verdict = record.passed.find(std::string_view(kernel.name));
    return json::object({{"op", kernel.op},
                         {"name", kernel.name},
                         {"takes", kernel.takes},
                         {"unproven", kernel.unproven},
                         {"check", verdict == record.passed.end() ? "" : (verdict->second ? "passed" : "failed")}});
  };
  return json::object({{"version", version()},
                       {"build", build_id()},
                       {"cuda", cuda_version()},
                       {"targets", cuda_targets()},
                       {"arch", device.arch},
                       {"sms", device.sms},
                       {"shared_memory", device.shared_memory},
                       {"features", json::list(feature_names(device.features), std::identity{})},
                       {"kernels", json::list(usable_kernels(device), row)},
                       {"tuned", std::ssize(record.choices)}})
      .text;
}

/// -1 is the CPU.
std::string describe_device(int64_t index) { return describe(context_on({static_cast<int32_t>(index)}).info()); }

std::string describe_arch(int64_t arch) { return describe(describe_card(arch)); }

const Op kOps[] = {{"_describe(int device) -> str", WOOTZ_BOX(describe_device)},
                   {"_describe_arch(int arch) -> str", WOOTZ_BOX(describe_arch)}};

}  // namespace
}  // namespace wootz::binding
