#include <iomanip>
#include <sstream>
#include <utility>

#include "torch/binding.h"

namespace wootz::binding {
namespace {

/// The build, a device (-1 is the CPU) and the kernels that it can run, as JSON.
std::string describe(int64_t index) {
  const DeviceInfo& device = context_on({static_cast<int32_t>(index)}).info();
  std::ostringstream json;
  json.imbue(std::locale::classic());
  json << R"({"version": )" << std::quoted(version()) << R"(, "cuda": )" << std::quoted(cuda_version())
       << R"(, "targets": )" << std::quoted(cuda_targets()) << R"(, "arch": )" << device.arch << R"(, "sms": )"
       << device.sms << R"(, "shared_memory": )" << device.shared_memory << R"(, "features": [)";
  const char* comma = "";
  for (const auto& name : feature_names(device.features)) json << std::exchange(comma, ", ") << std::quoted(name);
  json << R"(], "kernels": [)";
  comma = "";
  for (const auto& kernel : usable_kernels(device)) {
    json << std::exchange(comma, ", ") << R"({"op": )" << std::quoted(kernel.op) << R"(, "name": )"
         << std::quoted(kernel.name) << R"(, "takes": )" << std::quoted(kernel.takes) << '}';
  }
  json << "]}";
  return json.str();
}

const Op kOp("_describe(int device) -> str", WOOTZ_BOX(describe));

}  // namespace
}  // namespace wootz::binding
