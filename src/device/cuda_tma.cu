#include "core/tma_guard.h"
#include "device/launch.cuh"
#include "device/tma.cuh"

namespace wootz {
namespace {

/// Found at run time, so that the library loads on a machine without a driver.
auto* find_encoder() {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr),
             "find cuTensorMapEncodeTiled");
  if (!function) fail(Error::Kind::cuda, "the CUDA driver lacks cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

TmaDescriptor::TmaDescriptor(const void* data, int64_t width, const Dimension (&outer)[3], bool swizzle,
                             int box_width) {
  static auto* const encode = find_encoder();
  constexpr uint32_t kRow = 128;
  const uint32_t element = box_width > 1024 ? 8 : (box_width ? 4 : 1);  // A box has at most 256 in each dimension.
  uint64_t extents[4] = {static_cast<uint64_t>(width / element)}, strides[3];
  uint32_t box[4] = {box_width ? box_width / element : kRow};
  const uint32_t steps[4] = {1, 1, 1, 1};
  for (int d = 0; d < 3; ++d) {
    extents[d + 1] = outer[d].extent;
    strides[d] = outer[d].extent > 1 ? outer[d].stride : kRow;  // A lone row's stride may be anything.
    box[d + 1] = outer[d].box;
  }
  const auto wide = element == 8 ? CU_TENSOR_MAP_DATA_TYPE_UINT64 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  auto attempt = [&] {
    return encode(&map_, element == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : wide, 4, const_cast<void*>(data), extents,
                  strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                  swizzle ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = attempt();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    // This is the thread's first use of CUDA. Selecting the current device gives it a context.
    int device = 0;
    check_cuda(cudaGetDevice(&device), "find the current device");
    check_cuda(cudaSetDevice(device), "select the device");
    status = attempt();
  }
  if (status != CUDA_SUCCESS) fail(Error::Kind::cuda, "CUDA failed to encode a tensor map: error ", status);
  guard_small_tensor(map_.opaque, width, std::span(extents).subspan(1), strides);
}

}  // namespace wootz
