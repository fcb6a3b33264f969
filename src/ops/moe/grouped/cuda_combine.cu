// Adds up each token's weighted results, in the order of its slots.

#include "core/launch.cuh"
#include "device/pdl.cuh"
#include "device/vector.cuh"
#include "ops/moe/grouped/passes.h"
#include "ops/moe/routing.h"

namespace wootz {
namespace {

constexpr int kThreads = 128;

template <class Values, class T = typename Values::Value>
__global__ void __launch_bounds__(kThreads)
    combine_kernel(View<T> out, View<const T> results, View<const T> residual, const __grid_constant__ Routing routing,
                   const int32_t* rows, int64_t width, Divisor spans) {
  constexpr int kCount = Values::kCount, kBatch = kCount == 8 && sizeof(T) == 2 ? 9 : 3;
  pdl::release_and_wait();
  const int token = blockIdx.x / spans;
  const int64_t column = (int64_t{blockIdx.x % spans} * kThreads + threadIdx.x) * kCount;
  const Values addend = residual ? Values::load(residual.row(token), column, width) : Values{};
  float sums[kCount] = {};
#pragma unroll 1
  for (int first = 0; first < routing.token_slots; first += kBatch) {
    int row[kBatch];
    float weight[kBatch];
    Values values[kBatch];
    for (int i = 0; i < kBatch; ++i) {
      const bool real = first + i < routing.token_slots;
      row[i] = real ? rows[token * routing.token_slots + first + i] : -1;
      weight[i] = real ? routing.weight_of(token, first + i) : 0;
    }
    for (int i = 0; i < kBatch; ++i) values[i] = Values::load(results.row(row[i]), column, row[i] < 0 ? 0 : width);
    for (int i = 0; i < kBatch; ++i) {
      for (int j = 0; j < kCount; ++j) sums[j] = fmaf(row[i] < 0 ? 0 : weight[i], float(values[i][j]), sums[j]);
    }
  }
  Values total;
  for (int j = 0; j < kCount; ++j) total[j] = T(sums[j] + float(addend[j]));
  total.store(out.row(token), column, width);
}

}  // namespace

void combine_results(Context& context, const MoeArgs& args, const Buffers& buffers) {
  const int64_t tokens = args.out.shape[0], width = args.out.shape[1];
  auto run = [&]<class Values>() {
    using T = typename Values::Value;
    const int64_t spans = ceil_div(width, kThreads * Values::kCount);
    launch<combine_kernel<Values>>(context, {tokens * spans, kThreads}, View<T>(args.out),
                                   View<const T>(buffers.results), View<const T>(args.residual), Routing(args),
                                   buffers.rows, width, Divisor(spans));
  };
  with_vector_type(run, width, args.out, args.residual);
}

}  // namespace wootz
