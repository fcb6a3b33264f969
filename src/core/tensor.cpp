#include "wootz/tensor.h"

#include <algorithm>

#include "core/common.h"

namespace wootz {
namespace {

struct DTypeInfo {
  const char* name;
  int64_t size;
};

const DTypeInfo& info_of(DType dtype) {
  static constexpr DTypeInfo kInfo[] = {{"none", 0},    {"other", 1},    {"float32", 4},
                                        {"float16", 2}, {"bfloat16", 2}, {"float8_e4m3", 1},
                                        {"uint8", 1},   {"int32", 4},    {"int64", 8}};
  const auto index = static_cast<size_t>(dtype);
  if (index >= std::size(kInfo)) fail(Error::Kind::argument, "unknown dtype ", index);
  return kInfo[index];
}

}  // namespace

int64_t size_of(DType dtype) { return info_of(dtype).size; }

const char* name_of(DType dtype) { return info_of(dtype).name; }

Tensor Tensor::dense(void* data, DType dtype, Device device, std::initializer_list<int64_t> shape) {
  if (shape.size() > kMaxDims) {
    fail(Error::Kind::argument, "a tensor has ", shape.size(), " dimensions, expected at most ", kMaxDims);
  }
  Tensor tensor{data, dtype, device, std::ssize(shape)};
  std::ranges::copy(shape, tensor.shape);
  for (int64_t d = tensor.dims - 1, stride = 1; d >= 0; stride *= tensor.shape[d--]) tensor.strides[d] = stride;
  return tensor;
}

int64_t Tensor::elements() const {
  int64_t count = 1;
  for (int d = 0; d < dims; ++d) count *= shape[d];
  return count;
}

}  // namespace wootz
