// Several values that move in one load or store.
#pragma once

#include "core/view.h"
#include "device/shared.cuh"

namespace wootz {

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T values[kCount];

  WOOTZ_DEVICE T& operator[](int i) { return values[i]; }
  WOOTZ_DEVICE const T& operator[](int i) const { return values[i]; }

  /// Vector `index` of a row.
  WOOTZ_DEVICE static Vector load(const T* row, int64_t index) {
    return bit_cast<Vector>(Word(reinterpret_cast<const Word*>(row)[index]));
  }

  WOOTZ_DEVICE void store(T* row, int64_t index) const { reinterpret_cast<Word*>(row)[index] = bit_cast<Word>(*this); }

 private:
  // A built-in type, or the compiler would move the values one by one.
  using Word = std::conditional_t<sizeof(T) * kCount == sizeof(uint4), uint4, T>;
};

/// Calls `body.operator()<T, kCount>()` with the most values that rows of `width` in all the tensors can move at once.
template <class Body, class... Tensors>
void with_vector_type(Body&& body, int64_t width, const Tensor& first, const Tensors&... others) {
  with_float_type(first.dtype, [&]<class T>() {
    constexpr int kCount = kPieceBytes / sizeof(T);
    if (width % kCount == 0 && rows_aligned(kPieceBytes, first, others...))
      return body.template operator()<T, kCount>();
    body.template operator()<T, 1>();
  });
}

}  // namespace wootz
