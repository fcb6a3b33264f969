#include "wootz/context.h"

#include <algorithm>

#include "core/common.h"
#include "core/features.h"
#include "core/runtime.h"
#include "core/table.h"

namespace wootz {
namespace {

/// What the cards with the least have. Every portable kernel fits in it.
constexpr int64_t kLeastSharedMemory = int64_t{99} * 1024;

DeviceInfo limited(DeviceInfo info, const Settings& settings) {
  if (settings.max_sms < 0) fail(Error::Kind::argument, "max_sms is ", settings.max_sms, ", expected 0 or more");
  if (settings.max_shared_memory && settings.max_shared_memory < kLeastSharedMemory) {
    fail(Error::Kind::argument, "max_shared_memory is ", settings.max_shared_memory, ", expected 0 or at least ",
         kLeastSharedMemory);
  }
  info.features &= ~settings.disabled;
  info.batch_invariant = settings.batch_invariant != 0;
  if (settings.max_sms) info.sms = std::min(info.sms, settings.max_sms);
  if (settings.max_shared_memory && settings.max_shared_memory < info.shared_memory) {
    info.shared_memory = settings.max_shared_memory;
    info.features &= ~feature::tcgen05;  // Its kernels are compiled to take all.
  }
  return info;
}

}  // namespace

struct Context::State {
  Device device;
  void* stream;
  Settings settings;
  DeviceInfo info;
  Record record;
};

Context::Context(Device device, void* stream, const Settings& settings) {
  State state{device, stream, settings, device.is_cuda() ? query_gpu(device.index) : query_cpu()};
  state.info = limited(state.info, state.settings);
  if (state.settings.kernel) state.settings.kernel = kernel_named(state.settings.kernel).name;
  if (state.settings.record) state.record = *state.settings.record;
  state_ = new State(std::move(state));
  state_->info.record = state_->settings.record = &state_->record;
}

Context::~Context() { delete state_; }

Device Context::device() const { return state_->device; }

void* Context::stream() const { return state_->stream; }

const Settings& Context::settings() const { return state_->settings; }

const DeviceInfo& Context::info() const { return state_->info; }

}  // namespace wootz
