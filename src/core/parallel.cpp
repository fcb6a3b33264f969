#include "core/parallel.h"

#include <future>
#include <thread>

#include "core/common.h"

namespace wootz {

void detail::start_threads(int64_t count, void (*task)(const void*, int64_t, int64_t), const void* closure) {
  const auto threads = clamp<int64_t>(count, 1, std::max(std::thread::hardware_concurrency(), 1U));
  std::vector<std::future<void>> others;
  for (int64_t i = 1; i < threads; ++i) {
    others.push_back(std::async(std::launch::async, task, closure, count * i / threads, count * (i + 1) / threads));
  }
  task(closure, 0, count / threads);
  for (auto& other : others) other.get();
}

}  // namespace wootz
