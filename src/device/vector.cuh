// Some neighbouring values of a row, which move in as few loads and stores as its alignment allows.
#pragma once

#include <array>

#include "core/view.h"
#include "device/shared.cuh"

#define WOOTZ_WIDE_ACCESS_COMPILES (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1209)

namespace wootz {

/// Moves kBytes between registers and aligned global memory: 4, 8, 16 or, in one instruction where there is one, 32.
template <int kBytes>
struct Access {
  using Word = std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 8, uint2, uint4>>;

  WOOTZ_DEVICE static Word load(const void* from) { return *static_cast<const Word*>(from); }
  WOOTZ_DEVICE static void store(void* to, Word word) { *static_cast<Word*>(to) = word; }
};

template <>
struct Access<32> {
  struct Word {
    uint4 low, high;
  };

#if __CUDA_ARCH__ >= 1000 && WOOTZ_WIDE_ACCESS_COMPILES
  WOOTZ_DEVICE static Word load(const void* from) {
    Word w;
    asm volatile("ld.global.v8.b32 {%0,%1,%2,%3,%4,%5,%6,%7}, [%8];"
                 : "=r"(w.low.x), "=r"(w.low.y), "=r"(w.low.z), "=r"(w.low.w), "=r"(w.high.x), "=r"(w.high.y),
                   "=r"(w.high.z), "=r"(w.high.w)
                 : "l"(from)
                 : "memory");
    return w;
  }

  WOOTZ_DEVICE static void store(void* to, Word w) {
    asm volatile("st.global.v8.b32 [%8], {%0,%1,%2,%3,%4,%5,%6,%7};"
                 :
                 : "r"(w.low.x), "r"(w.low.y), "r"(w.low.z), "r"(w.low.w), "r"(w.high.x), "r"(w.high.y), "r"(w.high.z),
                   "r"(w.high.w), "l"(to)
                 : "memory");
  }
#else
  WOOTZ_DEVICE static Word load(const void* from) { return *static_cast<const Word*>(from); }
  WOOTZ_DEVICE static void store(void* to, Word word) { *static_cast<Word*>(to) = word; }
#endif
};

/// kCount values, moved kBytes at a time. With kBytes 0 they move one by one, and a row may end among them.
template <class T, int kValues, int kBytes>
struct Vector {
  using Value = T;
  static constexpr int kCount = kValues;
  /// The same number of other values, as aligned as these.
  template <class U, int kOthers = kCount>
  using Of = Vector<U, kOthers, kBytes ? int{sizeof(U)} * kOthers : 0>;

  T values[kCount];

  WOOTZ_DEVICE T& operator[](int i) { return values[i]; }
  WOOTZ_DEVICE const T& operator[](int i) const { return values[i]; }

  /// From `column` on, with zeros past `width`.
  WOOTZ_DEVICE static Vector load(const T* row, int64_t column, int64_t width) {
    if constexpr (kBytes == 0) {
      Vector vector;
      for (int i = 0; i < kCount; ++i) vector[i] = column + i < width ? row[column + i] : T{};
      return vector;
    } else {
      std::array<typename Access<kBytes>::Word, sizeof(values) / kBytes> words = {};
      for (int i = 0; i < words.size() && column < width; ++i)
        words[i] = Access<kBytes>::load(row + column + i * (kBytes / sizeof(T)));
      // Or else the compiler parts the values inside the branch, and waits for them there.
      auto packed = bit_cast<std::array<uint32_t, sizeof(values) / 4>>(words);
      for (uint32_t& word : packed) pin(word);
      return bit_cast<Vector>(packed);
    }
  }

  WOOTZ_DEVICE void store(T* row, int64_t column, int64_t width) const {
    if constexpr (kBytes == 0) {
      for (int i = 0; i < kCount; ++i) {
        if (column + i < width) row[column + i] = values[i];
      }
    } else {
      const auto words = bit_cast<std::array<typename Access<kBytes>::Word, sizeof(values) / kBytes>>(*this);
      for (int i = 0; i < words.size() && column < width; ++i)
        Access<kBytes>::store(row + column + i * (kBytes / sizeof(T)), words[i]);
    }
  }
};

/// Whether rows of `width` can move as vectors of `count` values and accesses of `bytes`. Quantised rows need less.
template <class... Tensors>
bool vectors_fit(int count, int bytes, int64_t width, const Tensors&... tensors) {
  auto fits = [&](const Tensor& t) { return rows_aligned(clamp<int64_t>(count * size_of(t.dtype), 1, bytes), t); };
  return width % count == 0 && (fits(tensors) && ...);
}

/// Calls `body.operator()<Vector>()` with the widest, up to kMostBytes, that all the tensors' rows allow.
template <int kMostBytes = kVectorBytes, class Body, class... Tensors>
void with_vector_type(Body&& body, int64_t width, const Tensor& first, const Tensors&... others) {
  with_float_type(first.dtype, [&]<class T>() {
    constexpr int kCount = std::max<int>(8, kMostBytes / sizeof(T));
    if (vectors_fit(kCount, kMostBytes, width, first, others...))
      return body.template operator()<Vector<T, kCount, kMostBytes>>();
    if constexpr (kMostBytes == kVectorBytes) {
      body.template operator()<Vector<T, 8, 0>>();
    } else {
      with_vector_type(body, width, first, others...);
    }
  });
}

}  // namespace wootz
