#include "core/check.h"
#include "core/table.h"
#include "epilogue/quantizer.h"
#include "ops/norm/kernels.h"

namespace wootz {
namespace {

void cpu_rms_norm(Context& context, const RmsNormArgs& args) {
  const int64_t width = args.x.shape[1];
  with_float_type(args.x.dtype, [&]<class T>() {
    const T *weight = data_of<const T>(args.weight), *x_weight = data_of<const T>(args.x_weight);
    const float residual_scale = args.residual_scale ? float(*data_of<const T>(args.residual_scale)) : 1;
    const auto offset = static_cast<float>(args.offset);
    auto scale_of = [&](const auto* values) {
      double squares = 0;
      for (int64_t i = 0; i < width; ++i) squares += double{float(values[i])} * float(values[i]);
      return static_cast<float>(1 / std::sqrt(squares / static_cast<double>(width) + args.eps));
    };
    cpu_write_rows(context, Recipe(args.out, args.quantizer, args.x.shape[0], width), args.x.dtype,
                   [&](int64_t token, float* values) {
                     const T* x = View<const T>(args.x).row(token);
                     T* residual = args.residual ? View<T>(args.residual).row(token) : nullptr;
                     const float x_scale = x_weight ? scale_of(x) : 1;
                     for (int64_t i = 0; i < width; ++i) {
                       float sum =
                           x_weight ? rounded<T>(float(x[i]) * x_scale * (float(x_weight[i]) + offset)) : float(x[i]);
                       if (residual) sum += float(residual[i]);
                       if (args.residual_scale) sum = rounded<T>(sum) * residual_scale;
                       if (residual) residual[i] = T(sum);
                       values[i] = args.round_before_weight ? sum : rounded<T>(sum);
                     }
                     const float scale = scale_of(values);
                     for (int64_t i = 0; i < width; ++i) {
                       const float unit = args.round_before_weight ? rounded<T>(values[i] * scale) : values[i] * scale;
                       values[i] = rounded<T>(unit * (weight ? float(weight[i]) + offset : 1));
                     }
                   });
  });
}

const Table<RmsNormArgs> kKernels("rms_norm", {{"cuda_rms_norm", feature::cuda, WOOTZ_IF_CUDA(cuda_rms_norm)},
                                               {"cpu_rms_norm", feature::cpu, cpu_rms_norm}});

}  // namespace

void check_op(const Context& context, const RmsNormArgs& args) {
  const Check check("rms_norm", context.device());
  check.tensor("x", args.x, kFloats, {kAny, kAny});
  const int64_t tokens = args.x.shape[0], width = args.x.shape[1];
  check_output(check, args.out, args.quantizer, tokens, width, args.x.dtype);
  check.optional("weight", args.weight, args.x.dtype, {width});
  check.optional("residual", args.residual, args.x.dtype, {tokens, width});
  check.optional("x_weight", args.x_weight, args.x.dtype, {width});
  check.optional("residual_scale", args.residual_scale, args.x.dtype, {1});
  check.that(!args.x_weight || (args.residual && !args.round_before_weight),
             "x_weight is given, expected it only with residual and without round_before_weight");
  check.that(!args.residual_scale || args.x_weight, "residual_scale is given, expected it only with x_weight");
  check.writes("out", {"x"}), check.writes("residual"), check.writes("scales");
  check.norm(args.eps, args.offset, args.weight || args.x_weight);
}

void rms_norm(Context& context, const RmsNormArgs& args) {
  check_op(context, args);
  kKernels.run(context, args);
}

}  // namespace wootz
