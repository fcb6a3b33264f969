// Bound by memory, or for few tokens by the launch. A thread takes one vector, so that even one row spreads over SMs.

#include "core/launch.cuh"
#include "device/pdl.cuh"
#include "device/vector.cuh"
#include "ops/activation/functions.h"
#include "ops/activation/kernels.h"

namespace wootz {
namespace {

constexpr int kThreads = 128;

template <class T, int kCount>
__global__ void __launch_bounds__(kThreads)
    gated_kernel(View<T> out, View<const T> x, int64_t vectors, unsigned row_blocks) {
  const int64_t token = blockIdx.x / row_blocks, i = int64_t{blockIdx.x % row_blocks} * kThreads + threadIdx.x;
  pdl::release_and_wait();
  if (i >= vectors) return;
  auto gate = Vector<T, kCount>::load(x.row(token), i);
  const auto values = Vector<T, kCount>::load(x.row(token), vectors + i);
  for (int j = 0; j < kCount; ++j) gate[j] = silu_and_mul(gate[j], values[j]);
  gate.store(out.row(token), i);
}

}  // namespace

void cuda_silu_and_mul(Context& context, const ActivationArgs& args) {
  const int64_t tokens = args.out.shape[0], width = args.out.shape[1];
  auto run = [&]<class T, int kCount>() {
    const int64_t vectors = width / kCount, row_blocks = ceil_div(vectors, kThreads);
    launch<gated_kernel<T, kCount>>(context, {.blocks = tokens * row_blocks, .threads = kThreads}, View<T>(args.out),
                                    View<const T>(args.x), vectors, static_cast<unsigned>(row_blocks));
  };
  with_vector_type(run, width, args.x, args.out);
}

}  // namespace wootz
