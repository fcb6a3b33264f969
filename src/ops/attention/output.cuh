// Where finished rows go, in 16 bits or as FP8.
#pragma once

#include <array>

#include "device/copy.cuh"
#include "device/mma.cuh"
#include "ops/attention/piece.h"

namespace wootz {

template <class T>
struct Output {
  View<T, 3> rows;
  const float* scale;
  int width;

  explicit Output(const Attention& a)
      : rows(a.out), scale(data_of<const float>(a.out_scale)), width(static_cast<int>(a.value_dim())) {}

  WOOTZ_DEVICE float load_scale() const { return scale ? *scale : 1; }

  /// Where the code of the value at `place` goes.
  WOOTZ_DEVICE uint8_t* code_of(const T* place) const {
    return reinterpret_cast<uint8_t*>(rows.data) + (place - rows.data);
  }

  WOOTZ_DEVICE static uint32_t codes(uint32_t pair, float inverse) {
    const auto values = bit_cast<std::array<T, 2>>(pair);
    return make_e4m3_pair(float(values[0]) * inverse, float(values[1]) * inverse);
  }
};

/// For kernels that finish split tiles. They are all latency, so they know when compiled whether they write FP8.
template <class T, bool kCodes>
struct SlotOutput : Output<T> {
  WOOTZ_DEVICE float load_scale() const { return kCodes ? *this->scale : 1; }

  /// Fours of a slot's row that lie 8 apart, times `factor`. Unless they are `in_order`, a four is two pairs that lie 8
  /// columns apart.
  template <int kCount>
  WOOTZ_DEVICE void store(Head at, int first_four, bool in_order, const float (&sums)[kCount], float factor,
                          float own_scale, bool wanted = true) const {
    const int first = in_order ? 4 * first_four : first_four / 4 * 16 + first_four % 4 * 2;
    const float inverse = 1 / own_scale;
    T* row = this->rows.row(at.token, at.head);
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int column = first + i / 2 * 32 + i % 2 * (in_order ? 2 : 8);
      const uint32_t pair = make_pair<T>(sums[2 * i] * factor, sums[2 * i + 1] * factor);
      const bool exists = wanted & (column < this->width);
      if constexpr (kCodes) {
        if (exists) *reinterpret_cast<uint16_t*>(this->code_of(row + column)) = this->codes(pair, inverse);
      } else {
        store_if(exists, reinterpret_cast<uint32_t*>(row + column), pair);
      }
    }
  }
};

/// Calls `visit<T, kCodes>()`.
template <class Visit>
void with_slot_output(const Attention& a, Visit visit) {
  with_16bit_type(a.q.dtype, [&]<class T>() {
    a.out_scale ? visit.template operator()<T, true>() : visit.template operator()<T, false>();
  });
}

}  // namespace wootz
