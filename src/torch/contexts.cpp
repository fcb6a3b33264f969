// The contexts that ops run in, and the settings that they follow. Each thread has its own.

#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <atomic>
#include <map>
#include <utility>

#include "core/runtime.h"
#include "torch/binding.h"

namespace wootz::binding {
namespace {

void on_torch_threads(int64_t count, void (*task)(const void*, int64_t, int64_t), const void* closure) {
  torch::stable::parallel_for(0, count, 1, [=](int64_t begin, int64_t end) { task(closure, begin, end); });
}

/// Looked up at run time, because a torch for the CPU lacks the function.
void* current_stream(int32_t device) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto getter = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<Getter>(dlsym(library ? library : RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream"));
  }();
  void* stream = nullptr;
  if (!getter || getter(device, &stream) != AOTI_TORCH_SUCCESS) {
    throw Error(Error::Kind::cuda, "torch has no CUDA stream for device " + std::to_string(device));
  }
  return stream;
}

thread_local Settings settings{.parallel_for = on_torch_threads};
thread_local std::map<std::pair<int32_t, void*>, Context> contexts;  ///< By device and stream.
std::atomic<uint64_t> contexts_version;

/// `disabled` is the names of features, between spaces.
void configure(const std::string& disabled, int64_t max_sms, int64_t max_shared_memory, const std::string& kernel,
               int64_t variant, bool batch_invariant) {
  Settings wanted{.max_sms = max_sms,
                  .max_shared_memory = max_shared_memory,
                  .kernel = kernel.empty() ? nullptr : kernel.c_str(),
                  .parallel_for = on_torch_threads,
                  .variant = variant,
                  .batch_invariant = batch_invariant};
  std::istringstream names(disabled);
  for (std::string name; names >> name;) wanted.disabled |= feature_named(name);
  const Context checked(Device::cpu(), nullptr, wanted);
  settings = checked.settings();
  contexts.clear();
}

void fence(int64_t device) { wootz::fence(context_on({static_cast<int32_t>(device)})); }

void late_copy(const std::vector<TorchTensor>& to, const std::vector<TorchTensor>& from) {
  auto views = [](const std::vector<TorchTensor>& tensors) {
    std::vector<Tensor> result(tensors.size());
    for (size_t i = 0; i < tensors.size(); ++i) result[i] = view(tensors[i]);
    return result;
  };
  wootz::late_copy(context_of(to.at(0)), views(to), views(from));
}

const Op kOps[] = {{"_configure(str disabled, int max_sms, int max_shared_memory, str kernel, int variant, bool "
                    "batch_invariant) -> ()",
                    WOOTZ_BOX(configure)},
                   {"_fence(int device) -> ()", WOOTZ_BOX(fence)},
                   {"_late_copy(Tensor(a!)[] to, Tensor[] sources) -> ()", WOOTZ_BOX(late_copy)}};

}  // namespace

void renew_contexts() { ++contexts_version; }

Context& context_on(Device device) {
  deferral::run_waiting();
  thread_local uint64_t version = 0;
  if (const uint64_t current = contexts_version; current != version) {
    contexts.clear();
    version = current;
  }
  void* const stream = device.is_cuda() ? current_stream(device.index) : nullptr;
  const std::pair key(device.index, stream);
  if (const auto found = contexts.find(key); found != contexts.end()) return found->second;
  const Record record = record_of(device);
  Settings own = settings;
  own.record = &record, own.observe = observer();
  return contexts.try_emplace(key, device, stream, own).first->second;
}

}  // namespace wootz::binding
