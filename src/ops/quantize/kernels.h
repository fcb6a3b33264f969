#pragma once

#include "core/view.h"
#include "wootz/quantize.h"

namespace wootz {

void cuda_quantize_nvfp4(Context& context, const QuantizeNvfp4Args& args);
void cpu_quantize_nvfp4(Context& context, const QuantizeNvfp4Args& args);

/// An item is one scale group. Divisions are exact, so that the CPU and the GPU give the same codes.
template <class T>
struct QuantizeNvfp4Job {
  View<uint8_t> codes;
  View<E4M3> scales;
  View<const T> x;
  const float* scale;
  int64_t rows, columns, groups;

  explicit QuantizeNvfp4Job(const QuantizeNvfp4Args& args)
      : codes(args.codes),
        scales(args.scales),
        x(args.x),
        scale(data_of<const float>(args.scale)),
        rows(args.x.shape[0]),
        columns(args.x.shape[1]),
        groups(args.scales.shape[1]) {}

  int64_t items() const { return rows * groups; }

  WOOTZ_INLINE void operator()(int64_t item) const {
    const int64_t row = item / groups, group = item % groups, first = group * kNvfp4Group;
    float values[kNvfp4Group], largest = 0;
    for (int i = 0; i < kNvfp4Group; ++i) {
      values[i] = first + i < columns ? float(x.row(row)[first + i]) : 0;
      // Codes cannot hold a NaN, so the scale does.
      if (fabsf(values[i]) > largest || values[i] != values[i]) largest = fabsf(values[i]);
    }
    const E4M3 group_scale(largest == 0 ? 0 : largest / (E2M1::kMax * *scale));
    const float step = float(group_scale) * *scale;
    auto code = [step](float value) { return step > 0 ? E2M1(value / step).bits : 0; };
    scales.row(row)[group] = group_scale;
    for (int i = 0; i < kNvfp4Group; i += 2)
      codes.row(row)[(first + i) / 2] = code(values[i]) | code(values[i + 1]) << 4;
  }
};

}  // namespace wootz
