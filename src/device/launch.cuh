// The one way that kernels are launched: on the context's device and stream, checked, and with PDL where it exists.
#pragma once

#include <atomic>
#include <climits>

#include "core/common.h"
#include "device/pdl.cuh"
#include "wootz/context.h"

namespace wootz {

void check_cuda(cudaError_t status, const char* action);

/// Makes a device current for a scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index) : index_(index) {
    check_cuda(cudaGetDevice(&previous_), "find the current device");
    if (previous_ != index_) check_cuda(cudaSetDevice(index_), "select the device");
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (previous_ != index_) cudaSetDevice(previous_);
  }

 private:
  int index_;
  int previous_ = 0;
};

/// Grids have one dimension, the only one that goes past 65,535.
struct Grid {
  int64_t blocks;
  int64_t threads;
  int64_t shared_memory = 0;
  int64_t cluster = 1;
  bool overlap = true;       ///< The kernel must then call `pdl::wait`.
  bool cooperative = false;  ///< Whether blocks wait for each other. They then start together, or the launch fails.
};

template <auto kKernel>
void allow_all_shared_memory(int device) {
  static std::atomic<uint64_t> done;
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (done.load() & bit) return;

  int limit = 0;
  cudaFuncAttributes attributes;
  check_cuda(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "describe the device");
  check_cuda(cudaFuncGetAttributes(&attributes, kKernel), "load a kernel");
  limit -= static_cast<int>(attributes.sharedSizeBytes);
  check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit), "configure a kernel");
  // An SM must drain to divide its memory anew, so kernels overlap only if all ask for the same division.
  check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100), "configure a kernel");
  done |= bit;
}

template <auto kKernel, class... Params>
void launch(const Context& context, const Grid& grid, const Params&... params) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT_MAX)
    fail(Error::Kind::unsupported, "a launch needs ", grid.blocks, " blocks, over CUDA's limit");
  const DeviceGuard guard(context.device().index);
  allow_all_shared_memory<kKernel>(context.device().index);

  cudaLaunchAttribute attributes[3];
  unsigned count = 0;
  if (grid.overlap && (context.info().features & feature::pdl)) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  if (grid.cooperative) {
    attributes[count].id = cudaLaunchAttributeCooperative;
    attributes[count++].val.cooperative = 1;
  }
  const cudaLaunchConfig_t config{.gridDim = static_cast<unsigned>(grid.blocks),
                                  .blockDim = static_cast<unsigned>(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_memory),
                                  .stream = static_cast<cudaStream_t>(context.stream()),
                                  .attrs = attributes,
                                  .numAttrs = count};
  check_cuda(cudaLaunchKernelEx(&config, kKernel, params...), "launch a kernel");
}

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
