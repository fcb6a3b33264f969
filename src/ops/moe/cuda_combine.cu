// Adds up each token's weighted results, in the order of its slots, and stores the sum or sends it to peers. It is
// bound by memory, so a thread has the loads of nine slots in flight.

#include "device/launch.cuh"
#include "device/pdl.cuh"
#include "device/vector.cuh"
#include "epilogue/lamport.h"
#include "gemm/routing.h"
#include "ops/moe/grouped.h"

namespace wootz {
namespace {

constexpr int kThreads = 128;

template <class Values, class T = typename Values::Value>
__global__ void __launch_bounds__(kThreads, 8)
    combine_kernel(View<T> out, View<const T> results, View<const T> residual, const __grid_constant__ Routing routing,
                   const int32_t* rows, int64_t width, Divisor spans, const __grid_constant__ LamportBuffer peers) {
  constexpr int kCount = Values::kCount, kBatch = 9;
  pdl::release_and_wait();
  const int token = blockIdx.x / spans;
  const int64_t column = (int64_t{blockIdx.x % spans} * kThreads + threadIdx.x) * kCount;
  const Values addend = residual ? Values::load(residual.row(token), column, width) : Values{};
  float acc[kCount] = {};
#pragma unroll 1
  for (int first = 0; first < routing.token_slots; first += kBatch) {
    // A lane looks up each slot. Results are aligned, padded and read once.
    const int choice = first + lane_index();
    const bool real = lane_index() < kBatch && choice < routing.token_slots;
    const int own_row = real ? rows[token * routing.token_slots + choice] : -1;
    const float given = real ? routing.weight_of(token, choice) : 0, own_weight = own_row < 0 ? 0 : given;
    uint4 vectors[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = __shfl_sync(~0U, own_row, i);
      if (row >= 0 && column < width) vectors[i] = __ldcs(reinterpret_cast<const uint4*>(results.row(row) + column));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = __shfl_sync(~0U, own_weight, i);
      const auto values = bit_cast<Values>(vectors[i]);
      for (int j = 0; j < kCount; ++j) acc[j] = fmaf(weight, float(values[j]), acc[j]);
    }
  }
  Values total;
  for (int j = 0; j < kCount; ++j) total[j] = T(acc[j] + float(addend[j]));
  if (!peers) return total.store(out.row(token), column, width);
  if (column < width) peers.send(peers.round(), token, column * sizeof(T), bit_cast<remote::Packet>(total));
}

/// With one result for each row, there is nothing to add. The host does not know how many there are.
template <class Values, class T = typename Values::Value>
__global__ void __launch_bounds__(kThreads)
    scatter_kernel(View<T> out, int64_t batch_stride, View<const T> results, const int32_t* places,
                   const int32_t* experts, const int32_t* count, int64_t width, Divisor spans) {
  pdl::release_and_wait();
  const int64_t column = (int64_t{blockIdx.x % spans} * kThreads + threadIdx.x) * Values::kCount;
  for (int row = blockIdx.x / spans, rows = column < width ? *count : 0; row < rows; row += gridDim.x / spans) {
    const auto values = bit_cast<Values>(__ldcs(reinterpret_cast<const uint4*>(results.row(row) + column)));
    values.store(out.row(places[row]) + experts[row] * batch_stride, column, width);
  }
}

}  // namespace

void scatter_results(Context& context, const BatchedMoeArgs& args, const Buffers& buffers) {
  const int64_t width = args.out.shape[2], spans = ceil_div(width, kThreads * 8);
  const int64_t at_once = std::min(args.max_rows, ceil_div(16 * int64_t{context.info().sms}, spans));
  with_16bit_type(args.out.dtype, [&]<class T>() {
    auto run = [&]<int kBytes>() {
      launch<scatter_kernel<Vector<T, 8, kBytes>>>(
          context, {at_once * spans, kThreads}, View<T>(select(args.out, 0, 0)), args.out.strides[0],
          View<const T>(buffers.results), buffers.tokens, buffers.experts, buffers.row_count, width, Divisor(spans));
    };
    vectors_fit(8, kVectorBytes, width, args.out) ? run.template operator()<kVectorBytes>()
                                                  : run.template operator()<0>();
  });
}

void combine_results(Context& context, const MoeArgs& args, const Buffers& buffers) {
  const int64_t tokens = args.out.shape[0], width = args.out.shape[1];
  const int64_t spans = ceil_div(width, kThreads * 8);
  with_16bit_type(args.out.dtype, [&]<class T>() {
    auto run = [&]<int kBytes>() {
      launch<combine_kernel<Vector<T, 8, kBytes>>>(
          context, {tokens * spans, kThreads}, View<T>(args.out), View<const T>(buffers.results),
          View<const T>(args.residual), Routing(args), buffers.rows, width, Divisor(spans), LamportBuffer(args.reduce));
    };
    vectors_fit(8, kVectorBytes, width, args.out, args.residual) ? run.template operator()<kVectorBytes>()
                                                                 : run.template operator()<0>();
  });
}

}  // namespace wootz
