// Bound by what one SM reads, since a block samples a row, with its histogram in shared memory. The row stays in L2
// between passes.

#include "device/launch.cuh"
#include "device/pdl.cuh"
#include "device/reduce.cuh"
#include "device/vector.cuh"
#include "ops/sample/kernels.h"
#include "ops/sample/sampler.h"

namespace wootz {
namespace {

constexpr int kThreads = kDigits / 2;

struct Scratch {
  uint32_t low[kDigits], high[kDigits];  ///< Halves, because shared memory adds only 32 bits natively.
  uint64_t warp_totals[kThreads / kWarp];
  uint64_t left;
  uint32_t digit;
};

template <class Values>
class BlockThreads {
  using T = typename Values::Value;
  static constexpr int kCount = Values::kCount;

 public:
  WOOTZ_DEVICE BlockThreads(const T* logits, uint32_t vocabulary, Scratch& scratch)
      : logits_(logits), vocabulary_(vocabulary), scratch_(scratch) {}

  template <class Visit>
  WOOTZ_DEVICE void for_each(Visit visit) const {
    const uint32_t vectors = vocabulary_ / kCount;
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < vectors; i += kThreads) {
      const auto values = Values::load(logits_, i * kCount, vocabulary_);
      for (int j = 0; j < kCount; ++j) visit(i * kCount + j, float(values[j]));
    }
    if (const uint32_t i = vectors * kCount + threadIdx.x; i < vocabulary_) visit(i, float(logits_[i]));
  }

  WOOTZ_DEVICE static uint64_t max(uint64_t value) { return block_reduce(value, Max{}); }

  WOOTZ_DEVICE void clear() {
    for (int i = 0; i < 2; ++i) scratch_.low[own_digit(i)] = scratch_.high[own_digit(i)] = 0;
    __syncthreads();
  }

  WOOTZ_DEVICE void add(uint32_t digit, uint32_t weight) {
    if (atomicAdd(&scratch_.low[digit], weight) + weight < weight) atomicAdd(&scratch_.high[digit], 1);
  }

  /// Also finds the weight of all digits above this thread's.
  WOOTZ_DEVICE uint64_t total() {
    __syncthreads();
    uint64_t running = weight(0) + weight(1);
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const uint64_t earlier = __shfl_up_sync(~0U, running, distance);
      if (lane_index() >= distance) running += earlier;
    }
    const int warp = threadIdx.x / kWarp;
    if (lane_index() == kWarp - 1) scratch_.warp_totals[warp] = running;
    __syncthreads();
    const uint64_t of_warp = scratch_.warp_totals[lane_index()];
    above_ = running - weight(0) - weight(1) + warp_reduce(lane_index() < warp ? of_warp : 0, Sum{});
    return warp_reduce(of_warp, Sum{});
  }

  WOOTZ_DEVICE uint32_t find(uint64_t& target) {
    for (int i = 0; i < 2; above_ += weight(i++)) {
      if (above_ <= target && target - above_ < weight(i))
        scratch_.digit = own_digit(i), scratch_.left = target - above_;
    }
    __syncthreads();
    target = scratch_.left;
    return scratch_.digit;
  }

 private:
  static_assert(kThreads == kWarp * kWarp);

  WOOTZ_DEVICE static int own_digit(int i) { return kDigits - 1 - 2 * threadIdx.x - i; }

  WOOTZ_DEVICE uint64_t weight(int i) const {
    return uint64_t{scratch_.high[own_digit(i)]} << 32 | scratch_.low[own_digit(i)];
  }

  const T* logits_;
  uint32_t vocabulary_;
  Scratch& scratch_;
  uint64_t above_ = 0;
};

template <class Values, class T = typename Values::Value>
__global__ void __launch_bounds__(kThreads, 1)
    sample_kernel(View<const T> logits, const __grid_constant__ SampleParams params) {
  __shared__ Scratch scratch;
  BlockThreads<Values> threads(logits.row(blockIdx.x), params.vocabulary, scratch);
  pdl::release_and_wait();
  const int64_t token = sample_row<T>(threads, params, blockIdx.x);
  if (threadIdx.x == 0) params.out[blockIdx.x] = token;
}

}  // namespace

void cuda_sample(Context& context, const SampleArgs& args) {
  auto run = [&]<class Values>() {
    launch<sample_kernel<Values>>(context, {.blocks = args.logits.shape[0], .threads = kThreads},
                                  View<const typename Values::Value>(args.logits), SampleParams(args));
  };
  with_vector_type(run, /*width=*/0, args.logits);  // The kernel takes a row's odd end one by one.
}

}  // namespace wootz
