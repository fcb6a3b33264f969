#pragma once

#include "core/view.h"
#include "wootz/sample.h"

namespace wootz {

void cuda_sample(Context& context, const SampleArgs& args);

/// A `PerRow`, as kernels read it.
template <class T, class Rows>
struct Setting {
  T all;
  Rows rows;
  bool per_row;

  WOOTZ_INLINE T operator[](int64_t row) const { return per_row ? rows[row] : all; }
};

struct RealSetting : Setting<float, const float*> {
  explicit RealSetting(const PerRow<double>& given)
      : Setting{static_cast<float>(given.all), data_of<const float>(given.rows), static_cast<bool>(given.rows)} {}
};

struct WholeSetting : Setting<int64_t, Indices> {
  explicit WholeSetting(const PerRow<int64_t>& given) : Setting{given.all, given.rows, static_cast<bool>(given.rows)} {}
};

}  // namespace wootz
