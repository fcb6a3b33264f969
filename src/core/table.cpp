#include "core/table.h"

#include <algorithm>

#include "core/common.h"

namespace wootz {
namespace {

using Registry = std::vector<std::pair<KernelInfo, Features>>;

/// Written only while the library loads.
Registry& registry() {
  static Registry rows;
  return rows;
}

}  // namespace

void detail::enlist(const KernelInfo& kernel, Features needs) { registry().emplace_back(kernel, needs); }

bool detail::is_trusted(const KernelInfo& kernel, const DeviceInfo& device) {
  if (!device.record) return !kernel.unproven;
  const auto found = device.record->passed.find(std::string_view(kernel.name));
  return found == device.record->passed.end() ? !kernel.unproven : found->second;
}

void detail::refuse_failed(const KernelInfo& kernel) {
  fail(Error::Kind::unsupported, kernel.op, ": the call needs the kernel ", kernel.name,
       ", which is off until it passes `wootz check` on this device");
}

void detail::refuse_forced(const KernelInfo& kernel, Features missing, bool varies) {
  std::string reason = varies ? "it is not batch-invariant" : concat("it takes only ", kernel.takes);
  if (missing) reason = "this device lacks";
  for (const auto& name : feature_names(missing)) reason += ' ' + name;
  fail(Error::Kind::unsupported, kernel.op, ": the kernel ", kernel.name, " was forced, but ", reason);
}

void detail::refuse_device(const char* op, const DeviceInfo& device) {
  constexpr int64_t kOldestArch = 80;
  if (device.arch == 0) fail(Error::Kind::unsupported, op, ": the settings leave no kernel for the CPU");
  if (device.arch < kOldestArch) {
    fail(Error::Kind::unsupported, op, ": this GPU is sm_", device.arch, ", and Wootz needs sm_80 or later");
  }
  fail(Error::Kind::unsupported, op, ": no kernel for sm_", device.arch, " in this build (", cuda_targets(),
       "): reinstall with TORCH_CUDA_ARCH_LIST=", device.arch / 10, '.', device.arch % 10);
}

std::string name_problem(std::string_view op, std::initializer_list<int64_t> traits) {
  std::string name(op);
  for (const int64_t trait : traits) (name += '/') += std::to_string(trait);
  return name;
}

KernelInfo kernel_named(std::string_view name) {
  for (const auto& [kernel, needs] : registry()) {
    if (kernel.name == name) return kernel;
  }
  fail(Error::Kind::argument, "this build has no kernel named '", name, "'");
}

std::vector<KernelInfo> usable_kernels(const DeviceInfo& device) {
  std::vector<KernelInfo> usable;
  for (const auto& [kernel, needs] : registry()) {
    if (!(needs & ~device.features)) usable.push_back(kernel);
  }
  std::ranges::stable_sort(usable, {}, [](const KernelInfo& kernel) { return std::string_view(kernel.op); });
  return usable;
}

}  // namespace wootz
