#include "ops/norm/kernels.h"
#include "ops/quantize/kernels.h"

namespace wootz {

void cpu_rms_norm(Context& context, const RmsNormArgs& args) {
  const int64_t width = args.x.shape[1];
  with_float_type(args.x.dtype, [&]<class T>() {
    const T* weight = data_of<const T>(args.weight);
    cpu_write_rows(context, Recipe(args.out, args.quantizer, args.x.shape[0], width), args.x.dtype,
                   [&](int64_t token, float* values) {
                     const T* x = View<const T>(args.x).row(token);
                     T* residual = args.residual ? View<T>(args.residual).row(token) : nullptr;
                     double squares = 0;
                     for (int64_t i = 0; i < width; ++i) {
                       const float sum = residual ? float(residual[i]) + float(x[i]) : float(x[i]);
                       if (residual) residual[i] = T(sum);
                       values[i] = args.round_before_weight ? sum : rounded<T>(sum);
                       squares += double{values[i]} * values[i];
                     }
                     const auto scale =
                         static_cast<float>(1 / std::sqrt(squares / static_cast<double>(width) + args.eps));
                     for (int64_t i = 0; i < width; ++i) {
                       const float unit = args.round_before_weight ? rounded<T>(values[i] * scale) : values[i] * scale;
                       values[i] = rounded<T>(unit * (weight ? float(weight[i]) : 1));
                     }
                   });
  });
}

}  // namespace wootz
