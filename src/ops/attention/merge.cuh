// Where attention's results go: to the output, or by way of the workspace if a row's keys were split among blocks.
#pragma once

#include "core/launch.cuh"
#include "device/pdl.cuh"
#include "device/shared.cuh"
#include "ops/attention/kernels.h"

namespace wootz {

template <class T>
struct AttentionOutput {
  View<T, 3> out;
  View<float> lse;
  float* partial_out;  ///< [tokens * heads][splits][dim]
  float* partial_lse;  ///< [tokens * heads][splits]
  int heads, dim, splits;

  AttentionOutput(const AttentionArgs& args, int splits)
      : out(args.out),
        lse(args.lse),
        partial_out(data_of<float>(args.workspace)),
        partial_lse(splits > 1 ? partial_out + args.out.elements() * splits : nullptr),
        heads(static_cast<int>(args.q.shape[1])),
        dim(static_cast<int>(args.q.shape[2])),
        splits(splits) {}

  /// A warp writes one row of one split. `value(column)` is normalised.
  template <class Value>
  WOOTZ_DEVICE void store(int token, int head, int split, float log_sum, Value value) const {
    if (splits == 1) {
      for (int i = lane_index(); i < dim; i += kWarp) out.row(token, head)[i] = T(value(i));
      if (lse && lane_index() == 0) lse.row(head)[token] = log_sum;
      return;
    }
    const int64_t part = int64_t{token * heads + head} * splits + split;
    if (lane_index() == 0) partial_lse[part] = log_sum;
    if (log_sum == -INFINITY) return;
    for (int i = lane_index(); i < dim; i += kWarp) partial_out[part * dim + i] = value(i);
  }
};

/// A block merges a row, with a thread for each value. It is bound by latency, so loads go out in batches.
template <class T>
__global__ void merge_kernel(const __grid_constant__ AttentionOutput<T> p) {
  constexpr int kBatch = 16;
  const int token = blockIdx.x / p.heads, head = blockIdx.x % p.heads;
  const float* log_sums = p.partial_lse + int64_t{blockIdx.x} * p.splits;
  const float* values = p.partial_out + int64_t{blockIdx.x} * p.splits * p.dim + threadIdx.x;
  pdl::release_and_wait();

  float largest = -INFINITY, total = 0, sum = 0;
#pragma unroll 1
  for (int first = 0; first < p.splits; first += kBatch) {
    float log_sum[kBatch], value[kBatch];
    const float before = largest;
    for (int i = 0; i < kBatch; ++i) {
      const bool exists = first + i < p.splits;
      log_sum[i] = exists ? log_sums[first + i] : -INFINITY;
      value[i] = exists ? values[int64_t{first + i} * p.dim] : 0;
    }
    for (const float one : log_sum) largest = fmaxf(largest, one);
    const float shrink = before == largest ? 1 : __expf(before - largest);
    total *= shrink, sum *= shrink;
    for (int i = 0; i < kBatch; ++i) {
      if (log_sum[i] == -INFINITY) continue;  // Such a split left its values unwritten.
      const float weight = __expf(log_sum[i] - largest);
      total += weight, sum += weight * value[i];
    }
  }
  p.out.row(token, head)[threadIdx.x] = T(total == 0 ? 0 : sum / total);
  if (p.lse && threadIdx.x == 0) p.lse.row(head)[token] = largest + logf(total);
}

template <class T>
void merge_splits(const Context& context, const AttentionOutput<T>& output, int64_t tokens) {
  if (output.splits > 1)
    launch<merge_kernel<T>>(context, {.blocks = tokens * output.heads, .threads = output.dim}, output);
}

}  // namespace wootz
