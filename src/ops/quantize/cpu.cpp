#include <algorithm>
#include <vector>

#include "core/parallel.h"
#include "ops/quantize/kernels.h"

namespace wootz {
namespace {

void write_fp8(const Recipe& r, int64_t token, const float* values) {
  auto* codes = reinterpret_cast<E4M3*>(r.out.row(token));
  if (r.format == Quantization::fp8_static) {
    for (int64_t i = 0; i < r.width; ++i) codes[i] = E4M3(values[i] * (1 / r.static_scale(token, i)));
    return;
  }
  for (int64_t group = 0; group < r.scale_columns; ++group) {
    const int64_t first = group * r.group_columns, end = std::min(first + r.group_columns, r.width);
    float largest = 0;
    for (int64_t i = first; i < end; ++i) largest = std::max(largest, std::fabs(values[i]));
    const float scale = r.scales(token, group) = r.fp8_scale(largest, r.load_given());
    for (int64_t i = first; i < end; ++i) codes[i] = E4M3(values[i] / scale);
  }
}

void write_nvfp4(const Recipe& r, int64_t token, const float* values) {
  for (int64_t first = 0; first < r.width; first += kNvfp4Group) {
    uint32_t largest = 0;
    for (int i = 0; i < kNvfp4Group; ++i) largest = std::max(largest, magnitude_bits(values[first + i]));
    const E4M3 scale = r.narrow_scales(token, first / kNvfp4Group) =
        Recipe::nvfp4_scale(bit_cast<float>(largest), r.load_given());
    for (int64_t i = first; i < first + kNvfp4Group; i += 2) {
      r.out.row(token)[i / 2] =
          static_cast<char>(Recipe::nvfp4_codes(values[i], values[i + 1], float(scale) * r.load_given()));
    }
  }
}

}  // namespace

void cpu_write_rows(const Context& context, const Recipe& r, DType dtype,
                    const std::function<void(int64_t, float*)>& compute) {
  if (r.narrow_scales.swizzled) std::fill_n(r.narrow_scales.data, r.scale_rows * r.scale_columns, E4M3{});
  parallel_for(context, r.tokens, 8 * (r.tokens - 1) * r.width, [&](int64_t begin, int64_t end) {
    std::vector<float> values(round_up(r.width, kNvfp4Group));
    for (int64_t token = begin; token < end; ++token) {
      compute(token, values.data());
      if (r.format == Quantization::none) {
        with_float_type(dtype, [&]<class T>() {
          for (int64_t i = 0; i < r.width; ++i) reinterpret_cast<T*>(r.out.row(token))[i] = T(values[i]);
        });
      } else {
        (r.format == Quantization::nvfp4 ? write_nvfp4 : write_fp8)(r, token, values.data());
      }
    }
  });
}

void cpu_quantize(Context& context, const QuantizeArgs& args) {
  const Recipe recipe(args.out, args.quantizer, args.x.shape[0], args.x.shape[1]);
  with_float_type(args.x.dtype, [&]<class T>() {
    cpu_write_rows(context, recipe, args.x.dtype, [&](int64_t token, float* values) {
      for (int64_t i = 0; i < recipe.width; ++i) values[i] = float(View<const T>(args.x).row(token)[i]);
    });
  });
}

void cpu_tensor_scale(Context&, const TensorScaleArgs& args) {
  float largest = kLeastMaximum;
  with_float_type(args.x.dtype, [&]<class T>() {
    for (int64_t token = 0; token < args.x.shape[0]; ++token) {
      const T* row = View<const T>(args.x).row(token);
      for (int64_t i = 0; i < args.x.shape[1]; ++i) largest = std::max(largest, std::fabs(float(row[i])));
    }
  });
  *data_of<float>(args.out) = largest / static_cast<float>(args.range);
}

void cpu_widen_nvfp4(Context& context, const WidenNvfp4Args& args) {
  with_float_type(args.out.dtype, [&]<class T>() { run_job(context, WidenNvfp4Job<T>(args)); });
}

}  // namespace wootz
