#pragma once

#include <cstdint>
#include <initializer_list>

#include "wootz/error.h"

namespace wootz {

/// `other` stands for any dtype that no op takes.
enum class DType : int32_t { none, other, float32, float16, bfloat16, float8_e4m3, uint8, int32, int64 };

WOOTZ_API int64_t size_of(DType dtype);
WOOTZ_API const char* name_of(DType dtype);

/// The CPU, or a CUDA device by its index.
struct Device {
  int32_t index = -1;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int32_t index) { return {index}; }

  constexpr bool is_cuda() const { return index >= 0; }
  constexpr bool operator==(const Device&) const = default;
};

/// A view of memory that the caller owns. A default-constructed view stands for an absent optional argument.
///
/// Strides count elements. Ops take any base address and any outer strides; the last dimension must be dense.
struct WOOTZ_API Tensor {
  static constexpr int kMaxDims = 5;

  void* data = nullptr;
  DType dtype = DType::none;
  Device device;
  int64_t dims = 0;
  int64_t shape[kMaxDims] = {};
  int64_t strides[kMaxDims] = {};

  /// A row-major view of `data`.
  static Tensor dense(void* data, DType dtype, Device device, std::initializer_list<int64_t> shape);

  int64_t elements() const;
  explicit operator bool() const { return dtype != DType::none; }
};

}  // namespace wootz
