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

  /// A four of a slot's row, times `factor`. Unless they are `in_order`, it is two pairs that lie 8 apart.
  WOOTZ_DEVICE void store_four(Head at, int four, bool in_order, float4 sums, float factor, float own_scale,
                               bool wanted = true) const {
    T* row = rows.row(at.token, at.head);
    const uint32_t pairs[2] = {make_pair<T>(sums.x * factor, sums.y * factor),
                               make_pair<T>(sums.z * factor, sums.w * factor)};
    for (int i = 0; i < 2; ++i) {
      const int column = in_order ? 4 * four + 2 * i : four / 4 * 16 + four % 4 * 2 + 8 * i;
      store_if(wanted & (column < width) & !scale, reinterpret_cast<uint32_t*>(row + column), pairs[i]);
      if (wanted & (column < width) & (scale != nullptr))
        *reinterpret_cast<uint16_t*>(code_of(row + column)) = codes(pairs[i], 1 / own_scale);
    }
  }
};

}  // namespace wootz
