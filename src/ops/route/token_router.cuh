// A warp routes a token in registers. Lane l has experts l, l + 32 and so on. The lanes' best set a bar that few
// experts pass, and each of those counts the others that are ahead of it.
#pragma once

#include <array>

#include "core/divisor.h"
#include "device/reduce.cuh"
#include "ops/route/kernels.h"

namespace wootz {

template <int kOwn>
class TokenRouter {
 public:
  struct Scratch {
    float scores[kOwn * kWarp];
    alignas(16) uint32_t ranks[kOwn * kWarp], others[kOwn * kWarp], chosen[kOwn * kWarp];
  };

  WOOTZ_DEVICE TokenRouter(const Router& router, Scratch& scratch, int64_t token)
      : r(router), scratch(scratch), token(token), padding(r.padding && r.padding[token]) {}

  /// Writes the ids. Without a bias, it leaves the scores for later.
  WOOTZ_DEVICE void choose(const Divisor& group_size) {
    float biases[kOwn] = {}, scores[kOwn] = {};
    shared_logit = r.shared_logit(token);
    load(logits, r.logits, token * r.logits_stride);
    if (r.bias) load(biases, r.bias, 0), score(scores);
    for (int i = 0; i < kOwn; ++i)
      ranks[i] = expert(i) < r.experts ? r.expert_rank(logits[i], scores[i], biases[i]) : kExcluded;
    if (r.top_groups < r.groups) exclude_groups(group_size), __syncwarp();
    put_in_order(list_from(find_bar()));
    __syncwarp();
    for (int i = lane; i < r.top_k; i += kWarp)
      r.ids.row(token)[i] = padding ? -1 : static_cast<int>(scratch.chosen[i]);
  }

  /// After that, writes the weights.
  WOOTZ_DEVICE void weigh() {
    if (float scores[kOwn]; !r.bias) score(scores);
    __syncwarp();
    float sum = 0;
#pragma unroll 4
    for (int i = 0; i < r.top_k; ++i) sum += scratch.scores[scratch.chosen[i]];
    for (int i = lane; i < r.top_k; i += kWarp)
      r.weights.row(token)[i] =
          padding ? 0 : scratch.scores[scratch.chosen[i]] * r.factor(sum) * r.expert_scale(scratch.chosen[i]);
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

  WOOTZ_DEVICE void score(float (&scores)[kOwn]) const {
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
    for (int i = 0; i < kOwn; ++i) scratch.scores[expert(i)] = scores[i];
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
      if ((lane & (sharers - 1)) == 0) scratch.others[group] = r.group_rank(best);
    }
    __syncwarp();

    uint32_t* const places = scratch.ranks;
#pragma unroll 1
    for (int group = lane; group < r.groups; group += kWarp) {
      const uint32_t own = scratch.others[group];
      int ahead = 0;
#pragma unroll 8
      for (int other = 0; other < r.groups; ++other) ahead += scratch.others[other] > own - (other < group);
      places[group] = ahead;
    }
    __syncwarp();
    for (int i = 0; i < kOwn; ++i) {
      if (places[expert(i) / group_size] >= r.top_groups) ranks[i] = kExcluded;
    }
  }

  /// A rank that at least top_k experts have or pass.
  WOOTZ_DEVICE uint32_t find_bar() const {
    uint32_t best = kExcluded;
    for (uint32_t rank : ranks) best = max(best, rank);
    scratch.chosen[lane] = best;
    __syncwarp();
    int ahead[4] = {};
    for (int i = 0; i < kWarp / 4; ++i) {
      const uint4 four = reinterpret_cast<const uint4*>(scratch.chosen)[i];
      ahead[0] += four.x > best, ahead[1] += four.y > best, ahead[2] += four.z > best, ahead[3] += four.w > best;
    }
    const bool leads = (ahead[0] + ahead[1]) + (ahead[2] + ahead[3]) < r.top_k;
    const uint32_t bar = __reduce_min_sync(~0U, leads ? best : UINT32_MAX);
    return r.top_k > kWarp ? kNanRank : max(bar, kNanRank);
  }

  /// Lists those experts' ranks and, as `others`, themselves, in rising order of the latter. Gives their number.
  WOOTZ_DEVICE int list_from(uint32_t bar) const {
    int count = 0;
    for (int i = 0; i < kOwn; ++i) {
      const uint32_t lanes = __ballot_sync(~0U, ranks[i] >= bar);
      const int place = count + __popc(lanes & ((1U << lane) - 1));
      if (ranks[i] >= bar) scratch.ranks[place] = ranks[i], scratch.others[place] = expert(i);
      count += __popc(lanes);
    }
    __syncwarp();
    return count;
  }

  /// Of two that tie, the earlier is ahead.
  WOOTZ_DEVICE void put_in_order(int count) const {
#pragma unroll 1
    for (int own = lane; own < count; own += kWarp) {
      const uint32_t rank = scratch.ranks[own], id = scratch.others[own];
      int ahead = 0;
#pragma unroll 1
      for (int first = 0; first < count; first += 16) {
        const auto next = *reinterpret_cast<const std::array<uint4, 4>*>(scratch.ranks + first);
        for (int i = 0; i < 16; ++i)
          ahead += first + i < count && bit_cast<std::array<uint32_t, 16>>(next)[i] > rank - (first + i < own);
      }
      if (ahead < r.top_k) scratch.chosen[ahead] = id;
    }
  }

  const Router& r;
  Scratch& scratch;
  const int64_t token;
  const bool padding;
  const int lane = lane_index();
  float logits[kOwn], shared_logit;
  uint32_t ranks[kOwn];
};

}  // namespace wootz
