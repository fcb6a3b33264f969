#include "core/cublas.h"
#include "core/features.h"
#include "core/runtime.h"
#include "device/launch.cuh"
#include "device/pdl.cuh"
#include "device/vector.cuh"
#include "wootz/build.h"

namespace wootz {
namespace {

__global__ void empty_kernel() {}

struct Copies {
  static constexpr int kMax = 24;
  struct {
    char* to;
    const char* from;
    int64_t bytes;
  } list[kMax];
};

__global__ void late_copy_kernel(const __grid_constant__ Copies copies) {
  pdl::wait();
  pdl::release();
  for (int i = 0; i < 20; ++i) __nanosleep(100'000);
  for (const auto& copy : copies.list) {
    for (int64_t i = threadIdx.x; i < copy.bytes; i += blockDim.x) copy.to[i] = copy.from[i];
  }
}

}  // namespace

void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // Reported here, so it must not be blamed on a later call.
  fail(Error::Kind::cuda, "CUDA failed to ", action, ": ", cudaGetErrorString(status));
}

Features usable_features(int64_t arch) {
  Features features = features_of(arch, cuda_targets());
  if (!WOOTZ_WIDE_ACCESS_COMPILES) features &= ~feature::wide_access;
  if (features && cublas::available()) features |= feature::cublas;
  return features;
}

DeviceInfo query_gpu(int index) {
  auto attribute = [index](cudaDeviceAttr name) {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, name, index), "describe the device");
    return value;
  };
  const int arch = 10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor);
  return {.features = usable_features(arch),
          .arch = arch,
          .sms = attribute(cudaDevAttrMultiProcessorCount),
          .shared_memory = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
}

void fence(Context& context) {
  if (context.device().is_cuda()) launch<empty_kernel>(context, {.blocks = 1, .threads = 1, .overlap = false});
}

void late_copy(Context& context, const std::vector<Tensor>& to, const std::vector<Tensor>& from) {
  if (!context.device().is_cuda() || to.size() != from.size() || to.size() > Copies::kMax) {
    fail(Error::Kind::argument, "late_copy: expected up to ", Copies::kMax, " pairs of CUDA tensors");
  }
  Copies copies{};
  for (size_t i = 0; i < to.size(); ++i) {
    const int64_t bytes = to[i].elements() * size_of(to[i].dtype);
    if (bytes != from[i].elements() * size_of(from[i].dtype)) {
      fail(Error::Kind::argument, "late_copy: the tensors of pair ", i, " differ in size");
    }
    copies.list[i] = {static_cast<char*>(to[i].data), static_cast<const char*>(from[i].data), bytes};
  }
  launch<late_copy_kernel>(context, {.blocks = 1, .threads = 256}, copies);
}

}  // namespace wootz
