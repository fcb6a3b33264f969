#include "device/launch.cuh"
#include "device/reduce.cuh"
#include "device/vector.cuh"
#include "epilogue/activation.h"
#include "ops/quantize/kernels.h"

namespace wootz {
namespace {

constexpr int kThreads = 256;

struct ClearJob {
  float* scale;

  int64_t items() const { return 1; }
  WOOTZ_DEVICE void operator()(int64_t) const { *scale = 0; }
};

/// Blocks meet in an integer maximum, which does not depend on their order.
template <class Values>
__global__ void __launch_bounds__(kThreads) tensor_scale_kernel(float* scale, View<const typename Values::Value> x,
                                                                int64_t tokens, int64_t width, float range) {
  pdl::release_and_wait();
  float largest = kLeastMaximum;
  for (int64_t token = blockIdx.x; token < tokens; token += gridDim.x) {
#pragma unroll 4
    for (int64_t column = threadIdx.x * Values::kCount; column < width; column += kThreads * Values::kCount) {
      const Values values = Values::load(x.row(token), column, width);
      for (int i = 0; i < Values::kCount; ++i) largest = fmaxf(largest, fabsf(float(values[i])));
    }
  }
  largest = block_reduce(largest, Max{});
  if (threadIdx.x == 0) atomicMax(reinterpret_cast<uint32_t*>(scale), bit_cast<uint32_t>(largest / range));
}

}  // namespace

void cuda_quantize(Context& context, const QuantizeArgs& args) {
  cuda_activate(context, {.out = args.out, .x = args.x, .activation = Activation::none, .quantizer = args.quantizer});
}

void cuda_tensor_scale(Context& context, const TensorScaleArgs& args) {
  const int64_t tokens = args.x.shape[0], width = args.x.shape[1];
  launch_job(context, ClearJob{data_of<float>(args.out)});
  auto run = [&]<class Values>() {
    const Grid grid{.blocks = clamp<int64_t>(tokens, 1, 8 * context.info().sms), .threads = kThreads};
    launch<tensor_scale_kernel<Values>>(context, grid, data_of<float>(args.out),
                                        View<const typename Values::Value>(args.x), tokens, width,
                                        static_cast<float>(args.range));
  };
  with_vector_type(run, width, args.x);
}

void cuda_widen_nvfp4(Context& context, const WidenNvfp4Args& args) {
  with_float_type(args.out.dtype, [&]<class T>() { launch_job(context, WidenNvfp4Job<T>(args)); });
}

}  // namespace wootz
