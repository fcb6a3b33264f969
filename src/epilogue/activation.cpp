#include "epilogue/activation.h"
#include "epilogue/quantizer.h"

namespace wootz {

void cpu_activate(Context& context, const ActivationArgs& args) {
  const int64_t width = result_width(args);
  const Inputs inputs = inputs_of(args.activation);
  const int64_t step = inputs == Inputs::neighbours ? 2 : 1, apart = inputs == Inputs::halves ? width : step - 1;
  with_float_type(args.x.dtype, [&]<class T>() {
    cpu_write_rows(context, Recipe(args.out, args.quantizer, args.x.shape[0], width), args.x.dtype,
                   [&](int64_t token, float* values) {
                     const T* x = View<const T>(args.x).row(token);
                     with_activation<T>(args.activation, static_cast<float>(args.alpha), static_cast<float>(args.limit),
                                        [&](auto function) {
                                          for (int64_t i = 0; i < width; ++i)
                                            values[i] =
                                                rounded<T>(function(float(x[i * step]), float(x[i * step + apart])));
                                        });
                   });
  });
}

}  // namespace wootz
