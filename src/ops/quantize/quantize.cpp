#include <algorithm>

#include "core/parallel.h"
#include "core/table.h"
#include "ops/quantize/kernels.h"

namespace wootz {
namespace {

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

const Table<QuantizeArgs> kQuantizeKernels("quantize", {{"cuda_quantize", feature::cuda, WOOTZ_IF_CUDA(cuda_quantize)},
                                                        {"cpu_quantize", feature::cpu, cpu_quantize}});

const Table<TensorScaleArgs> kScaleKernels("tensor_scale",
                                           {{"cuda_tensor_scale", feature::cuda, WOOTZ_IF_CUDA(cuda_tensor_scale)},
                                            {"cpu_tensor_scale", feature::cpu, cpu_tensor_scale}});

const Table<WidenNvfp4Args> kWidenKernels("widen_nvfp4",
                                          {{"cuda_widen_nvfp4", feature::cuda, WOOTZ_IF_CUDA(cuda_widen_nvfp4)},
                                           {"cpu_widen_nvfp4", feature::cpu, cpu_widen_nvfp4}});

}  // namespace

void check_op(const Context& context, const QuantizeArgs& args) {
  const Check check("quantize", context.device());
  check.tensor("x", args.x, kFloats, {kAny, kAny});
  check_output(check, args.out, args.quantizer, args.x.shape[0], args.x.shape[1], args.x.dtype);
  check.writes("out"), check.writes("scales");
}

void quantize(Context& context, const QuantizeArgs& args) {
  check_op(context, args);
  kQuantizeKernels.run(context, args);
}

void tensor_scale(Context& context, const TensorScaleArgs& args) {
  const Check check("tensor_scale", context.device());
  check.tensor("x", args.x, kFloats, {kAny, kAny});
  check.tensor("out", args.out, DType::float32, {1, 1});
  check.that(args.range > 0, "range is ", args.range, ", expected more than 0");
  check.writes("out");
  kScaleKernels.run(context, args);
}

void widen_nvfp4(Context& context, const WidenNvfp4Args& args) {
  const Check check("widen_nvfp4", context.device());
  check.tensor("out", args.out, kFloats, {kAny, kAny});
  check_nvfp4(check, "codes", args.codes, args.scales, args.swizzled != 0, args.out.shape[0], args.out.shape[1]);
  check.writes("out");
  kWidenKernels.run(context, args);
}

}  // namespace wootz
