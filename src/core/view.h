// Typed views of tensors, which is what kernels take, and the step from a run-time dtype to a template argument.
#pragma once

#include <algorithm>
#include <type_traits>

#include "core/numbers.h"
#include "wootz/tensor.h"

namespace wootz {

/// A tensor of kDims dimensions whose last is dense. Indexing all the others gives a pointer to a row.
template <class T, int kDims = 2>
struct View {
  T* data;
  int64_t strides[kDims - 1];

  View(const Tensor& tensor) : data(static_cast<T*>(tensor.data)) {
    for (int d = 0; d < kDims - 1; ++d) strides[d] = tensor.strides[d];
  }

  template <class... Index>
  WOOTZ_INLINE T* row(Index... index) const {
    static_assert(sizeof...(Index) == kDims - 1);
    T* pointer = data;
    int d = 0;
    ((pointer += index * strides[d++]), ...);
    return pointer;
  }

  WOOTZ_INLINE explicit operator bool() const { return data != nullptr; }
};

/// A vector of int32 or int64.
struct Indices {
  const void* data;
  bool wide;

  Indices(const Tensor& tensor) : data(tensor.data), wide(tensor.dtype == DType::int64) {}

  WOOTZ_INLINE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

/// A vector of float32, float16 or bfloat16.
struct Floats {
  const void* data;
  DType dtype;

  Floats(const Tensor& tensor) : data(tensor.data), dtype(tensor.dtype) {}
  WOOTZ_INLINE Floats(const void* data, DType dtype) : data(data), dtype(dtype) {}

  WOOTZ_INLINE float operator[](int64_t i) const {
    if (dtype == DType::float32) return static_cast<const float*>(data)[i];
    const uint16_t bits = static_cast<const uint16_t*>(data)[i];
    return dtype == DType::float16 ? float(bit_cast<Float16>(bits)) : float(bit_cast<BFloat16>(bits));
  }

  WOOTZ_INLINE explicit operator bool() const { return data != nullptr; }
};

template <class T>
T* data_of(const Tensor& tensor) {
  return static_cast<T*>(tensor.data);
}

/// The bytes from one row of a matrix to the next.
inline int64_t row_pitch(const Tensor& matrix) { return matrix.strides[0] * size_of(matrix.dtype); }

inline int64_t row_bytes(const Tensor& matrix) { return matrix.shape[1] * size_of(matrix.dtype); }

/// The same tensor, for a `View` whose strides count bytes.
inline Tensor bytes_of(Tensor tensor) {
  for (int d = 0; d + 1 < tensor.dims; ++d) tensor.strides[d] *= size_of(tensor.dtype);
  return tensor;
}

/// Entry `index` along a dimension, without that dimension. An absent tensor stays so.
inline Tensor select(Tensor tensor, int dimension, int64_t index) {
  if (!tensor) return tensor;
  tensor.data = static_cast<char*>(tensor.data) + index * tensor.strides[dimension] * size_of(tensor.dtype);
  for (int d = dimension; d + 1 < tensor.dims; ++d) {
    tensor.shape[d] = tensor.shape[d + 1], tensor.strides[d] = tensor.strides[d + 1];
  }
  --tensor.dims;
  return tensor;
}

/// At most `count` entries of the last dimension.
inline Tensor columns_from(Tensor tensor, int64_t first, int64_t count) {
  int64_t& width = tensor.shape[tensor.dims - 1];
  tensor.data = static_cast<char*>(tensor.data) + first * size_of(tensor.dtype), width = std::min(count, width - first);
  return tensor;
}

/// Whether every row of every tensor starts on a multiple of `bytes`. Absent tensors do.
template <class... Tensors>
bool rows_aligned(int64_t bytes, const Tensors&... tensors) {
  auto aligned = [bytes](const Tensor& t) {
    auto offsets = reinterpret_cast<uintptr_t>(t.data);
    for (int d = 0; d + 1 < t.dims; ++d) offsets |= t.shape[d] > 1 ? t.strides[d] * size_of(t.dtype) : 0;
    return offsets % bytes == 0;
  };
  return (aligned(tensors) && ...);
}

/// Calls `body.operator()<T>()`, for a dtype already checked to be one of the two.
template <class Body>
void with_16bit_type(DType dtype, Body&& body) {
  dtype == DType::float16 ? body.template operator()<Float16>() : body.template operator()<BFloat16>();
}

/// Likewise with float32 as a third.
template <class Body>
void with_float_type(DType dtype, Body&& body) {
  dtype == DType::float32 ? body.template operator()<float>() : with_16bit_type(dtype, body);
}

}  // namespace wootz
