// Each device's record, and what `wootz check` and `wootz tune` need in order to write it.

#include <atomic>
#include <mutex>

#include "torch/binding.h"
#include "torch/json.h"

namespace wootz::binding {
namespace {

std::mutex mutex;
/// By path. A file is read once, so that all threads choose alike whatever other processes write.
std::map<std::string, Record> records;
std::vector<Call> calls;
std::atomic<bool> watching;

DeviceInfo as_it_is(int64_t index) { return Context(Device{static_cast<int32_t>(index)}).info(); }

std::string path_of(int64_t device) { return record_path(as_it_is(device)); }

template <class Change>
void amend(int64_t index, Change change) {
  const DeviceInfo device = as_it_is(index);
  const std::string path = record_path(device);
  const std::scoped_lock lock(mutex);
  Record record = read_record(path, device);
  change(record);
  write_record(path, device, record);
  records[path] = record;
  renew_contexts();
}

void record_verdict(int64_t device, const std::string& kernel, bool passed) {
  amend(device, [&](Record& record) { record.passed[kernel] = passed; });
}

/// With no kernel, the problem goes back to the default.
void record_choice(int64_t device, const std::string& problem, const std::string& kernel, int64_t variant) {
  amend(device, [&](Record& record) {
    record.choices.erase(problem);
    if (!kernel.empty()) record.choices[problem] = {kernel, variant};
  });
}

void note(const Call& call) {
  const std::scoped_lock lock(mutex);
  calls.push_back(call);
}

void watch(bool on) {
  watching = on;
  renew_contexts();
}

/// Those since it was last asked, as JSON.
std::string take_calls() {
  auto choice = [](const Choice& c) { return json::object({{"kernel", c.kernel}, {"variant", c.variant}}); };
  auto call = [&](const Call& c) {
    return json::object(
        {{"op", c.op}, {"kernel", c.kernel}, {"problem", c.problem}, {"candidates", json::list(c.candidates, choice)}});
  };
  const std::scoped_lock lock(mutex);
  return json::list(std::exchange(calls, {}), call).text;
}

const Op kOps[] = {{"_record_path(int device) -> str", WOOTZ_BOX(path_of)},
                   {"_record_verdict(int device, str kernel, bool passed) -> ()", WOOTZ_BOX(record_verdict)},
                   {"_record_choice(int device, str problem, str kernel, int variant) -> ()", WOOTZ_BOX(record_choice)},
                   {"_watch(bool on) -> ()", WOOTZ_BOX(watch)},
                   {"_take_calls() -> str", WOOTZ_BOX(take_calls)}};

}  // namespace

Record record_of(Device device) {
  const DeviceInfo info = as_it_is(device.index);
  const std::string path = record_path(info);
  const std::scoped_lock lock(mutex);
  const auto [found, is_new] = records.try_emplace(path);
  if (is_new) found->second = read_record(path, info);
  return found->second;
}

decltype(Settings::observe) observer() { return watching ? note : nullptr; }

}  // namespace wootz::binding
