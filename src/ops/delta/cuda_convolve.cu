// The convolution, SiLU and the norms of q and k, for requests that are chunked. It is bound by memory. Half a warp has
// a head in a run of a request's tokens, and slides a window along it. Only a request's first run sees its slot.

#include <array>

#include "device/copy.cuh"
#include "device/launch.cuh"
#include "device/mma.cuh"
#include "device/reduce.cuh"
#include "epilogue/activation.h"
#include "ops/delta/kernels.h"

namespace wootz::delta {
namespace {

constexpr int kThreads = 128, kHeadLanes = kMaxDim / 8, kRun = 32, kAtOnce = 4;

template <class T>
struct Params {
  Batch batch;
  Inputs<T> in;
  View<T> mixed;
  Divisor run_blocks, key_heads, group;
};

/// Runs are numbered so that no sum over requests is needed, which leaves some numbers unused.
WOOTZ_DEVICE int first_run(const Batch& batch, int request) { return batch.tokens(request).begin / kRun + request; }

WOOTZ_DEVICE int owner_of(const Batch& batch, int run) {
  int request = 0;
  for (int last = batch.count() - 1; request < last;) {
    const int middle = (request + last + 1) / 2;
    first_run(batch, middle) <= run ? request = middle : last = middle - 1;
  }
  return request;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 4) convolve_kernel(const __grid_constant__ Params<T> p) {
  using Eight = std::array<T, 8>;
  const Heads& heads = p.in.heads;
  const int run = blockIdx.x / p.run_blocks, own = threadIdx.x % kHeadLanes * 8;
  const int head = (blockIdx.x % p.run_blocks * kThreads + threadIdx.x) / kHeadLanes,
            value_head = head - 2 * heads.key_heads;
  const bool is_v = value_head >= 0;
  const Column column = is_v ? Column{Column::v, value_head / p.group, value_head % p.group * heads.value_dim + own}
                             : Column{head / p.key_heads, head % p.key_heads, own};
  const bool exists = value_head < heads.value_heads() && own < (is_v ? heads.value_dim : heads.key_dim);
  pdl::release_and_wait();

  const Request r = p.batch.request(owner_of(p.batch, run));
  const int first = (run - r.tokens.begin / kRun - r.index) * kRun, end = min(first + kRun, r.tokens.size());
  if (!r.is_chunked() || first < 0 || first >= end) return;
  const History<T> history(p.in, r, column);
  auto load = [&](const T* from, bool wanted = true) { return load_vector_if(exists && wanted && from, from, 0); };
  uint4 taps[kMaxTaps], window[kMaxTaps - 1 + kAtOnce];
  for (int i = 0; i < kMaxTaps; ++i) taps[i] = load(p.in.weight.row(history.channel) + 8 * i);
  for (int i = 0; i < kMaxTaps - 1; ++i) window[i] = load(history[first + i + 1 - kMaxTaps]);

#pragma unroll 1
  for (int token = first; token < end; token += kAtOnce) {
    for (int i = 0; i < kAtOnce; ++i) window[kMaxTaps - 1 + i] = load(history.own(token + i), token + i < end);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      float values[8], squares = 0;
      for (int c = 0; c < 8; ++c) {
        float sum = 0;
        for (int j = 0; j < kMaxTaps; ++j)
          sum += float(bit_cast<Eight>(taps[c / 2])[c % 2 * kMaxTaps + j]) * float(bit_cast<Eight>(window[i + j])[c]);
        values[c] = times_sigmoid(sum, sum), squares += values[c] * values[c];
      }
      squares = warp_reduce<kHeadLanes>(squares, Sum{});
      const float scale = is_v ? 1 : rsqrtf(squares + kUnitEps);
      auto* to = reinterpret_cast<uint4*>(p.mixed.row(r.tokens.begin + token + i) + history.channel);
      if (exists && token + i < end) *to = make_vector<T>([&](int c) { return values[c] * scale; });
    }
    for (int i = 0; i < kMaxTaps - 1; ++i) window[i] = window[kAtOnce + i];
  }
  if (exists && first == 0) history.save(load, [](T* to, uint4 row) { *reinterpret_cast<uint4*>(to) = row; });
}

}  // namespace

void cuda_convolve(Context& context, const DeltaRuleArgs& args, const Tensor& mixed) {
  const Heads heads(args);
  const int64_t runs = args.q.shape[0] / kRun + args.lengths.shape[0];
  const int run_blocks = ceil_div((2 * heads.key_heads + heads.value_heads()) * kHeadLanes, kThreads);
  with_16bit_type(args.q.dtype, [&]<class T>() {
    launch<convolve_kernel<T>>(context, {.blocks = runs * run_blocks, .threads = kThreads},
                               Params<T>{Batch(args), Inputs<T>(args), mixed, Divisor(run_blocks),
                                         Divisor(heads.key_heads), Divisor(heads.group)});
  });
}

}  // namespace wootz::delta
