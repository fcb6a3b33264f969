// Runs a job, as in core/parallel.h, with a GPU thread for each item. For work that is not worth a kernel of its own.
#pragma once

#include "core/launch.cuh"
#include "device/pdl.cuh"

namespace wootz {

template <class Job>
__global__ void job_kernel(const __grid_constant__ Job job, int64_t items) {
  pdl::release_and_wait();
  if (const int64_t item = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; item < items) job(item);
}

template <class Job>
void launch_job(const Context& context, const Job& job) {
  constexpr int kThreads = 256;
  launch<job_kernel<Job>>(context, {.blocks = ceil_div(job.items(), kThreads), .threads = kThreads}, job, job.items());
}

}  // namespace wootz
