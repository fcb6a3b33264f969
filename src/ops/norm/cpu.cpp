#include "core/view.h"
#include "ops/norm/kernels.h"

namespace wootz {

void cpu_rms_norm(Context&, const RmsNormArgs& args) {
  with_float_type(args.x.dtype, [&]<class T>() {
    const int64_t width = args.x.shape[1];
    const T* weight = data_of<const T>(args.weight);
    for (int64_t token = 0; token < args.x.shape[0]; ++token) {
      const T* x = View<const T>(args.x).row(token);
      if (args.residual) {
        T* residual = View<T>(args.residual).row(token);
        for (int64_t i = 0; i < width; ++i) residual[i] = T(float(residual[i]) + float(x[i]));
        x = residual;
      }
      double squares = 0;
      for (int64_t i = 0; i < width; ++i) squares += double{float(x[i])} * float(x[i]);
      const auto scale = static_cast<float>(1 / std::sqrt(squares / static_cast<double>(width) + args.eps));
      T* out = View<T>(args.out).row(token);
      for (int64_t i = 0; i < width; ++i) out[i] = T(float(x[i]) * scale * (weight ? float(weight[i]) : 1));
    }
  });
}

}  // namespace wootz
