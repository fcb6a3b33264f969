// Threads and vector instructions for the CPU kernels.
#pragma once

#include "wootz/context.h"

namespace wootz {
namespace detail {

void start_threads(int64_t count, void (*task)(const void*, int64_t, int64_t), const void* closure);

template <class Body>
void run_range(const void* body, int64_t begin, int64_t end) {
  (*static_cast<const Body*>(body))(begin, end);
}

#ifdef __x86_64__
/// The same, with all of the body compiled again for wider vectors.
template <class Body>
[[gnu::target("avx2,fma"), gnu::flatten]] void run_range_avx2(const void* body, int64_t begin, int64_t end) {
  (*static_cast<const Body*>(body))(begin, end);
}
#endif

}  // namespace detail

/// Runs `body(begin, end)` over [0, count), on several threads if `work` (multiplications, roughly) repays it.
template <class Body>
void parallel_for(const Context& context, int64_t count, int64_t work, const Body& body) {
  auto* task = detail::run_range<Body>;
#ifdef __x86_64__
  if (context.info().features & feature::avx2) task = detail::run_range_avx2<Body>;
#endif
  const ParallelFor pool = context.settings().parallel_for;
  if (work < (pool ? 1 << 15 : 1 << 20)) return task(&body, 0, count);
  (pool ? pool : detail::start_threads)(count, task, &body);
}

/// With a partial sum for each of kLanes, which the compiler makes a vector.
template <int kLanes, class A, class B>
float dot(const A* a, const B* b, int64_t count) {
  float acc[kLanes] = {}, sum = 0;
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) acc[lane] += float(a[at + lane]) * float(b[at + lane]);
  }
  for (; at < count; ++at) sum += float(a[at]) * float(b[at]);
  for (const float partial : acc) sum += partial;
  return sum;
}

/// A job has `items()` independent items, and `job(item)` does one, which is some tens of operations.
template <class Job>
void run_job(const Context& context, const Job& job) {
  parallel_for(context, job.items(), 32 * job.items(), [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) job(item);
  });
}

}  // namespace wootz
