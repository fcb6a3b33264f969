// A warp routes a token in registers. Lane l has experts l, l + 32 and so on, and each choice is two reductions over
// the warp.
#pragma once

#include "core/divisor.h"
#include "device/reduce.cuh"
#include "ops/route/kernels.h"

namespace wootz {

template <int kOwn>
class TokenRouter {
 public:
  struct Scratch {
    float scores[kOwn * kWarp];
    uint32_t ranks[kOwn * kWarp], group_ranks[kOwn * kWarp];
  };

  WOOTZ_DEVICE TokenRouter(const Router& router, Scratch& scratch) : r(router), scratch(scratch) {}

  WOOTZ_DEVICE void run(int64_t token, const Divisor& group_size) {
    const bool padding = r.padding && r.padding[token];
    const float shared_logit = r.shared_logit(token);
    score(token);
    if (r.top_groups < r.groups) exclude_groups(group_size);
    __syncwarp();

    uint32_t* const chosen = scratch.ranks;
    float sum = 0;
#pragma unroll 1
    for (int i = 0; i < r.top_k; ++i) sum += scratch.scores[chosen[i] = take_best()];
    __syncwarp();
    for (int i = lane; i < r.top_k; i += kWarp) {
      r.ids.row(token)[i] = padding ? -1 : static_cast<int>(chosen[i]);
      r.weights.row(token)[i] = padding ? 0 : scratch.scores[chosen[i]] * r.factor(sum) * r.expert_scale(chosen[i]);
    }
    if (lane == 0) r.weigh_shared(token, shared_logit, padding);
  }

 private:
  WOOTZ_DEVICE int expert(int own) const { return own * kWarp + lane; }

  /// The dtype is tested once, so that all loads are under way together.
  WOOTZ_DEVICE void load(float (&values)[kOwn], const Floats& from, int64_t first) const {
    auto as = [&]<class T>(T) {
      const T* row = static_cast<const T*>(from.data) + first;
      for (int i = 0; i < kOwn; ++i) values[i] = float(row[min(expert(i), r.experts - 1)]);
    };
    from.dtype == DType::float32 ? as(0.0f) : (from.dtype == DType::float16 ? as(Float16{}) : as(BFloat16{}));
  }

  WOOTZ_DEVICE void score(int64_t token) {
    float logits[kOwn], biases[kOwn] = {}, scores[kOwn];
    load(logits, r.logits, token * r.logits_stride);
    if (r.bias) load(biases, r.bias, 0);
    if (r.softmax) {
      float largest = -INFINITY, total = 0;
      for (float logit : logits) largest = fmaxf(largest, logit);
      largest = value_of(__reduce_max_sync(~0U, rank_of(largest)));
      for (int i = 0; i < kOwn; ++i) total += scores[i] = expert(i) < r.experts ? expf(logits[i] - largest) : 0;
      const float inverse = 1 / warp_reduce(total, Sum{});
      for (float& score : scores) score *= inverse;
    } else {
      for (int i = 0; i < kOwn; ++i) scores[i] = __fdividef(1, 1 + expf(-logits[i]));
    }
    for (int i = 0; i < kOwn; ++i) {
      scratch.scores[expert(i)] = scores[i];
      ranks[i] = expert(i) < r.experts ? r.expert_rank(logits[i], scores[i], biases[i]) : kExcluded;
    }
  }

  /// Neighbouring lanes share a group, where there are too few groups for all.
  WOOTZ_DEVICE void exclude_groups(const Divisor& group_size) {
    for (int i = 0; i < kOwn; ++i) scratch.ranks[expert(i)] = ranks[i];
    __syncwarp();
    const int shift = max(__clz(r.groups - 1) - 27, 0), sharers = 1 << shift;
#pragma unroll 1
    for (int first = 0; first < r.groups; first += kWarp) {
      const int group = first + (lane >> shift), end = min(group + 1, r.groups) * r.group_size;
      BestTwo best;
#pragma unroll 4
      for (int e = group * r.group_size + (lane & (sharers - 1)); e < end; e += sharers) best.add(scratch.ranks[e]);
      for (int distance = 1; distance < sharers; distance *= 2) {
        const BestTwo other{__shfl_xor_sync(~0U, best.first, distance), __shfl_xor_sync(~0U, best.second, distance)};
        best.add(other.first), best.add(other.second);
      }
      if ((lane & (sharers - 1)) == 0) scratch.group_ranks[group] = r.group_rank(best);
    }
    __syncwarp();

    uint32_t* const places = scratch.ranks;
#pragma unroll 1
    for (int group = lane; group < r.groups; group += kWarp) {
      const uint32_t own = scratch.group_ranks[group];
      int ahead = 0;
#pragma unroll 8
      for (int other = 0; other < r.groups; ++other) ahead += scratch.group_ranks[other] > own - (other < group);
      places[group] = ahead;
    }
    __syncwarp();
    for (int i = 0; i < kOwn; ++i) {
      if (places[expert(i) / group_size] >= r.top_groups) ranks[i] = kExcluded;
    }
  }

  WOOTZ_DEVICE int take_best() {
    uint32_t own_best = kExcluded;
    for (uint32_t rank : ranks) own_best = max(own_best, rank);
    const uint32_t best = __reduce_max_sync(~0U, own_best);
    int first = kMaxRoutedExperts;
    for (int i = kOwn - 1; i >= 0; --i) first = ranks[i] == own_best ? expert(i) : first;
    first = __reduce_min_sync(~0U, own_best == best ? first : kMaxRoutedExperts);
    for (int i = 0; i < kOwn; ++i) ranks[i] = expert(i) == first ? kExcluded : ranks[i];
    return first;
  }

  const Router& r;
  Scratch& scratch;
  const int lane = lane_index();
  uint32_t ranks[kOwn];
};

}  // namespace wootz
