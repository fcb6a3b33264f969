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

  View<char> out;
  DType dtype;
  int64_t count;
  Indices rows;
  typename Format::Reader reader;
  const float* row_scales;
  WeightSpec spec;

  explicit DequantizeJob(const DequantizeArgs& args)
      : out(bytes_of(args.out)),
        dtype(args.out.dtype),
        count(args.out.shape[0]),
        rows(args.rows),
        reader(args.weight, args.weight_scales, args.spec),
        row_scales(data_of<const float>(args.weight_scales)),
        spec(args.spec) {}

  int64_t items() const { return count * ceil_div(spec.k, kSpan); }

  WOOTZ_INLINE void operator()(int64_t item) const {
    const int64_t spans = ceil_div(spec.k, kSpan), index = item / spans, first = item % spans * kSpan;
    float values[kSpan] = {};
    if (const int64_t row = rows.data ? rows[index] : index; row >= 0 && row < spec.n) {
      const int side = static_cast<int>(spec.gated ? row >= spec.n / 2 : row % 2);
      const int64_t pair = spec.gated ? row - side * (spec.n / 2) : row / 2;
      reader.read(values, pair, side, first, kSpan);
      for (int i = 0; kRowScales && i < kSpan; ++i) values[i] *= row_scales[kTiled ? 2 * pair + side : row];
    }
    auto store = [&](auto* to) {
      for (int i = 0; i < kSpan && first + i < spec.k; ++i)
        to[first + i] = std::remove_pointer_t<decltype(to)>(values[i]);
    };
    if (dtype == DType::float32) return store(reinterpret_cast<float*>(out.row(index)));
    dtype == DType::float16 ? store(reinterpret_cast<Float16*>(out.row(index)))
                            : store(reinterpret_cast<BFloat16*>(out.row(index)));
  }
};

// Each calls `run(job)`.

template <class Run>
void with_job(const PackArgs& args, Run run) {
  Tensor out = args.out, scales;
  open_weight(out, scales, args.spec);
  with_format(args.spec, [&]<class Format>() {
    if constexpr (requires { typename Format::Survey; }) run(typename Format::Survey(out, scales, args));
    if constexpr (Packed<Format>) {
      if (args.out) run(typename Format::Pack(out, scales, args));
    }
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
