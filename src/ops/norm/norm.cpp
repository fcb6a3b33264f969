#include "core/check.h"
#include "core/table.h"
#include "epilogue/quantizer.h"
#include "ops/norm/kernels.h"

namespace wootz {
namespace {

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

const Table<RmsNormArgs> kKernels("rms_norm", {{"cuda_rms_norm", feature::cuda, WOOTZ_IF_CUDA(cuda_rms_norm)},
                                               {"cpu_rms_norm", feature::cpu, cpu_rms_norm}});

}  // namespace

void rms_norm(Context& context, const RmsNormArgs& args) {
  const Check check("rms_norm", context.device());
  check.tensor("x", args.x, kFloats, {kAny, kAny});
  const int64_t tokens = args.x.shape[0], width = args.x.shape[1];
  check_output(check, args.out, args.quantizer, tokens, width, args.x.dtype);
  check.optional("weight", args.weight, args.x.dtype, {width});
  check.optional("residual", args.residual, args.x.dtype, {tokens, width});
  check.writes("out", {"x"}), check.writes("residual"), check.writes("scales");
  check.that(args.eps >= 0, "eps is ", args.eps, ", expected 0 or more");
  kKernels.run(context, args);
}

}  // namespace wootz
