// Bound by memory, or for few tokens by latency. A block takes a row and keeps it in registers, so that all loads,
// the weight's too, are in flight at once. What of a very long row does not fit is read twice.

#include "core/launch.cuh"
#include "device/pdl.cuh"
#include "device/reduce.cuh"
#include "device/vector.cuh"
#include "ops/norm/kernels.h"

namespace wootz {
namespace {

constexpr int kMaxThreads = 512;
/// The vectors that a thread keeps.
constexpr int kKept = 2;

template <class T>
struct Params {
  View<T> out, residual;
  View<const T> x;
  const T* weight;
  int64_t vectors;
  float inverse_width, eps;
};

template <class T, int kCount>
__global__ void __launch_bounds__(kMaxThreads) rms_norm_kernel(const __grid_constant__ Params<T> p) {
  using Values = Vector<T, kCount>;
  const T* x = p.x.row(blockIdx.x);
  T* residual = p.residual.row(blockIdx.x);
  T* out = p.out.row(blockIdx.x);
  auto index = [](int kept) { return threadIdx.x + kept * blockDim.x; };
  auto load_if = [](const T* row, int64_t i) { return row ? Values::load(row, i) : Values{}; };
  pdl::release_and_wait();

  float squares = 0;
  auto accumulate = [&](Values& values, const Values& earlier, int64_t i) {
    if (residual) {
      for (int j = 0; j < kCount; ++j) values[j] = T(float(values[j]) + float(earlier[j]));
      values.store(residual, i);
    }
    for (int j = 0; j < kCount; ++j) squares += float(values[j]) * float(values[j]);
  };
  Values kept[kKept], earlier[kKept], weights[kKept];
  for (int k = 0; k < kKept; ++k) {
    if (index(k) >= p.vectors) continue;
    kept[k] = Values::load(x, index(k));
    earlier[k] = load_if(residual, index(k));
    weights[k] = load_if(p.weight, index(k));
  }
  for (int k = 0; k < kKept; ++k) {
    if (index(k) < p.vectors) accumulate(kept[k], earlier[k], index(k));
  }
#pragma unroll 1
  for (int64_t i = index(kKept); i < p.vectors; i += blockDim.x) {
    Values values = Values::load(x, i);
    accumulate(values, load_if(residual, i), i);
  }

  const float scale = rsqrtf(block_reduce(squares, Sum{}) * p.inverse_width + p.eps);
  auto finish = [&](Values values, const Values& weight, int64_t i) {
    for (int j = 0; j < kCount; ++j) values[j] = T(float(values[j]) * scale * (p.weight ? float(weight[j]) : 1));
    values.store(out, i);
  };
  for (int k = 0; k < kKept; ++k) {
    if (index(k) < p.vectors) finish(kept[k], weights[k], index(k));
  }
#pragma unroll 1
  for (int64_t i = index(kKept); i < p.vectors; i += blockDim.x) {
    finish(Values::load(residual ? residual : x, i), load_if(p.weight, i), i);
  }
}

}  // namespace

void cuda_rms_norm(Context& context, const RmsNormArgs& args) {
  const int64_t tokens = args.x.shape[0], width = args.x.shape[1];
  auto run = [&]<class T, int kCount>() {
    const Params<T> params{.out = args.out,
                           .residual = args.residual,
                           .x = args.x,
                           .weight = data_of<const T>(args.weight),
                           .vectors = width / kCount,
                           .inverse_width = 1.0f / width,
                           .eps = static_cast<float>(args.eps)};
    const int64_t threads = std::min<int64_t>(round_up(ceil_div(params.vectors, kKept), kWarp), kMaxThreads);
    launch<rms_norm_kernel<T, kCount>>(context, {.blocks = tokens, .threads = threads}, params);
  };
  with_vector_type(run, width, args.x, args.out, args.residual, args.weight);
}

}  // namespace wootz
