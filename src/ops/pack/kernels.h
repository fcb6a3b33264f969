// Weights into and out of their private layouts, as jobs that the CPU and the GPU both run.
#pragma once

#include "formats/formats.h"

namespace wootz {

void cuda_pack(Context& context, const PackArgs& args);
void cuda_dequantize(Context& context, const DequantizeArgs& args);

/// An item is one span of a row.
template <class Format>
struct DequantizeJob {
  static constexpr int kSpan = Format::Reader::kSpan;
  static constexpr bool kTiled = Format::kInfo.tiled, kRowScales = Format::kInfo.row_scales;

  View<float> out;
  typename Format::Reader reader;
  const float* row_scales;
  WeightSpec spec;

  explicit DequantizeJob(const DequantizeArgs& args)
      : out(args.out),
        reader(args.weight, args.weight_scales, args.spec),
        row_scales(data_of<const float>(args.weight_scales)),
        spec(args.spec) {}

  int64_t items() const { return spec.n * ceil_div(spec.k, kSpan); }

  WOOTZ_INLINE void operator()(int64_t item) const {
    const int64_t spans = ceil_div(spec.k, kSpan), by_pairs = item / spans, first = item % spans * kSpan;
    const int64_t row = row_of(spec, by_pairs / 2, static_cast<int>(by_pairs % 2));
    float values[kSpan];
    reader.read(values, by_pairs / 2, static_cast<int>(by_pairs % 2), first, kSpan);
    const float scale = kRowScales ? row_scales[kTiled ? by_pairs : row] : 1;
    for (int i = 0; i < kSpan && first + i < spec.k; ++i) out.row(row)[first + i] = values[i] * scale;
  }
};

// Each calls `run(job)`.

template <class Run>
void with_job(const PackArgs& args, Run run) {
  Tensor out = args.out, scales;
  open_weight(out, scales, args.spec);
  with_format(args.spec, [&]<class Format>() {
    if constexpr (Packed<Format>) run(typename Format::Pack(out, scales, args));
  });
}

template <class Run>
void with_job(DequantizeArgs args, Run run) {
  open_weight(args.weight, args.weight_scales, args.spec);
  with_format(args.spec, [&]<class Format>() {
    if constexpr (Format::kInfo.bits < 16) run(DequantizeJob<Format>(args));
  });
}

}  // namespace wootz
