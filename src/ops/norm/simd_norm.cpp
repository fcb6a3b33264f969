// The CPU's RMS norm of one row.

#include "core/simd.h"
#include "core/view.h"
#include "ops/norm/kernels.h"

namespace wootz {
namespace {

using namespace simd;

/// Squares are summed in float64, where none overflows.
template <class T>
float inverse_rms(const T* values, int64_t width, double eps) {
  double squares[kLanes] = {}, sum = 0;
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vector value = upcast(values + i, width - i);
    for (int lane = 0; lane < kLanes; ++lane) squares[lane] += double{value[lane]} * value[lane];
  }
  for (const double partial : squares) sum += partial;
  return static_cast<float>(1 / std::sqrt(sum / static_cast<double>(width) + eps));
}

template <class T>
[[gnu::flatten]] void normalize(const RmsNormArgs& args, int64_t token, float* values) {
  const T *weight = data_of<const T>(args.weight), *x_weight = data_of<const T>(args.x_weight);
  const T *x = View<const T>(args.x).row(token), *residual_scale = data_of<const T>(args.residual_scale);
  T* residual = args.residual ? View<T>(args.residual).row(token) : nullptr;
  const int64_t width = args.x.shape[1];
  const auto offset = static_cast<float>(args.offset);

  const float x_scale = x_weight ? inverse_rms(x, width, args.eps) : 1;
  for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
    Vector sum = upcast(x + i, left);
    if (x_weight) sum = simd::rounded<T>(sum * x_scale * (upcast(x_weight + i, left) + offset));
    if (residual) sum += upcast(residual + i, left);
    if (residual_scale) sum = simd::rounded<T>(sum) * float(*residual_scale);
    if (residual) downcast(residual + i, sum, left);
    downcast(values + i, args.round_before_weight ? sum : simd::rounded<T>(sum), left);
  }

  const float scale = inverse_rms(values, width, args.eps);
  for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
    Vector unit = upcast(values + i, left) * scale;
    if (args.round_before_weight) unit = simd::rounded<T>(unit);
    if (weight) unit *= upcast(weight + i, left) + offset;
    downcast(values + i, simd::rounded<T>(unit), left);
  }
}

}  // namespace

template <>
void simd_rms_norm<kIsa>(const RmsNormArgs& args, int64_t token, float* values) {
  with_float_type(args.x.dtype, [&]<class T>() { normalize<T>(args, token, values); });
}

}  // namespace wootz
