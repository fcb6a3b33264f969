// Each block of the direct kernels finds for itself which slots share an expert. All number the groups alike.
#pragma once

#include "device/shared.cuh"
#include "ops/moe/direct/layout.h"
#include "ops/moe/routing.h"

namespace wootz {

class Groups {
 public:
  WOOTZ_DEVICE Groups(const DirectLayout& layout, const Routing& routing) : l_(layout), routing_(routing) {}

  /// By all threads, before `form`. It reads no global memory.
  WOOTZ_DEVICE void clear() const {
    for (int expert = threadIdx.x; expert < routing_.experts; expert += blockDim.x) latest_group(expert) = -1;
  }

  /// By all threads. Gives their number.
  WOOTZ_DEVICE int form() const {
    for (int slot = threadIdx.x; slot < routing_.slots; slot += blockDim.x)
      slot_expert(slot) = routing_.expert_of(slot);
    __syncthreads();
    if (threadIdx.x < kWarp) {
      int count = 0;
#pragma unroll 1
      for (int first = 0; first < routing_.slots; first += kWarp) count += seat(first + lane_index(), count);
      if (threadIdx.x == 0) at<int>(l_.group_count, 0) = count;
    }
    __syncthreads();
    return at<int>(l_.group_count, 0);
  }

  WOOTZ_DEVICE int16_t& slot_expert(int slot) const { return at<int16_t>(l_.slot_experts, slot); }
  WOOTZ_DEVICE int16_t& expert(int group) const { return at<int16_t>(l_.group_experts, group); }
  WOOTZ_DEVICE uint8_t& size(int group) const { return at<uint8_t>(l_.group_sizes, group); }
  WOOTZ_DEVICE int16_t& member(int group, int i) const {
    return at<int16_t>(l_.members, (group << l_.group_shift) + i);
  }

 private:
  template <class T>
  WOOTZ_DEVICE static T& at(int offset, int index) {
    return shared<T>(dynamic_shared_memory() + offset + index * sizeof(T));
  }

  WOOTZ_DEVICE int16_t& latest_group(int expert) const { return at<int16_t>(l_.latest_groups, expert); }

  /// A warp's slots join their experts' latest groups while those have room. Gives the number of new groups.
  WOOTZ_DEVICE int seat(int slot, int groups) const {
    const int own = slot < routing_.slots ? slot_expert(slot) : -1, last_seat = (1 << l_.group_shift) - 1;
    const int latest = own >= 0 ? latest_group(own) : -1, taken = latest >= 0 ? size(latest) : 0;
    const uint32_t peers = __match_any_sync(~0U, own), before = (1U << lane_index()) - 1;
    const int seat = (taken + __popc(peers & before)) & last_seat;

    const uint32_t openers = __ballot_sync(~0U, own >= 0 && seat == 0);
    const uint32_t own_openers = openers & peers & (2 * before + 1);
    const int group = own_openers ? groups + __popc(openers << __clz(own_openers)) - 1 : latest;
    const bool last_peer = (peers & ~before) == before + 1;
    __syncwarp();
    if (own >= 0) {
      member(group, seat) = slot;
      if (seat == 0) expert(group) = own;
      if (seat == last_seat || last_peer) size(group) = seat + 1;
      if (last_peer) latest_group(own) = group;
    }
    __syncwarp();
    return __popc(openers);
  }

  const DirectLayout& l_;
  const Routing& routing_;
};

}  // namespace wootz
