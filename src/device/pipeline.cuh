// A pipeline of stages at the start of shared memory, and the barriers that pass each between producers and consumers.
#pragma once

#include "core/pipeline_layout.h"
#include "device/cluster.cuh"
#include "device/cta.cuh"
#include "device/tma.cuh"

namespace wootz {

/// A position in the pipeline, and the parity of the lap that it is on.
struct PipelineState {
  int slot = 0;
  uint32_t parity = 0;
};

/// The K blocks that pass through the pipeline, `step` to a stage.
struct KRange {
  int first, end, step;

  // When the next kernel may start, if that is with at most `left` K blocks still to be requested.
  WOOTZ_DEVICE bool releases_at_once(int left) const { return end - first <= left; }
  WOOTZ_DEVICE bool releases_at(int k_block, int left) const {
    return end - k_block > left && end - k_block - step <= left;
  }
};

struct Pipeline {
  const PipelineLayout& layout;
  const SharedAddress base;

  WOOTZ_DEVICE SharedAddress stage(int slot) const { return base + slot * layout.stage_bytes; }
  WOOTZ_DEVICE Barrier full(int slot) const { return barrier(2 * slot + 2); }
  WOOTZ_DEVICE Barrier empty(int slot) const { return barrier(2 * slot + 3); }

  /// One more, for the partial sums that other blocks send.
  WOOTZ_DEVICE Barrier reduced() const { return barrier(0); }

  /// By each consumer, for the PDL wait. It ends the producers' `pace`.
  template <class Cta>
  WOOTZ_DEVICE void await_inputs(Cta cta) const {
    cta.wait();
    if (threadIdx.x == 0) woken().arrive();
  }

  /// kStep divides the count of stages.
  template <int kStep = 1>
  WOOTZ_DEVICE void advance(PipelineState& at) const {
    if ((at.slot += kStep) < layout.stages) return;
    at.slot = kStep == 1 ? 0 : at.slot - layout.stages;
    at.parity ^= 1;
  }

  /// By one warp.
  WOOTZ_DEVICE void init(int producers, int consumer_warps) const {
    if (const int slot = lane_index(); slot < layout.stages) {
      full(slot).init(producers);
      empty(slot).init(consumer_warps * layout.releasing_lanes);
    }
    if (lane_index() == 0) woken().init(1);
  }

  /// Whether this lane arrives when its warp is done with a stage.
  WOOTZ_DEVICE bool releases() const { return lane_index() < layout.releasing_lanes; }

  WOOTZ_DEVICE void release(int slot) const {
    __syncwarp();
    if (releases()) empty(slot).arrive();
  }

  /// A producer's loop, which holds its PDL wait. Weights that are `prefetchable` are requested for a lap before it.
  /// With a `pace`, `kOneLane` stops that as soon as x can be had, which would otherwise queue behind them.
  /// `kReclaims` is for a producer by TMA, whose consumers may release a stage before they use their loads.
  template <bool kReclaims = false, bool kOneLane = false, class Cta, class Weights, class Waiting, class X>
  WOOTZ_DEVICE PipelineState fill(Cta cta, KRange k_blocks, bool prefetchable, Weights copy_weights,
                                  Waiting before_wait, X copy_x) const {
    int early_end = k_blocks.first;
#pragma unroll 1
    for (int slot = 0; prefetchable && slot < layout.stages && early_end < k_blocks.end; ++slot) {
      copy_weights(slot, early_end);
      early_end += k_blocks.step;
      pause();
      if (kOneLane && layout.pace && woken().has_ended(0)) break;
    }
    before_wait(early_end);
    cta.wait();

    PipelineState at;
#pragma unroll 1
    for (; k_blocks.first < early_end; k_blocks.first += k_blocks.step, advance(at)) copy_x(at.slot, k_blocks.first);
    return refill<kReclaims>(at, k_blocks, copy_weights, copy_x);
  }

  /// Goes on from where `fill` ended.
  template <bool kReclaims = false, class Weights, class X>
  WOOTZ_DEVICE PipelineState refill(PipelineState at, KRange k_blocks, Weights copy_weights, X copy_x) const {
#pragma unroll 1
    for (int k_block = k_blocks.first; k_block < k_blocks.end; k_block += k_blocks.step, advance(at)) {
      empty(at.slot).wait(at.parity ^ 1);
      if constexpr (kReclaims) reclaim_shared();
      copy_weights(at.slot, k_block);
      copy_x(at.slot, k_block);
    }
    return at;
  }

  WOOTZ_DEVICE void pause() const {
    const uint32_t start = clock();
    while (uint32_t(clock()) - start < layout.pace && !woken().has_ended(0)) __nanosleep(32);
  }

  WOOTZ_DEVICE Barrier woken() const { return barrier(1); }
  WOOTZ_DEVICE Barrier barrier(int i) const { return {base + layout.barriers_offset + i * Barrier::kBytes}; }
};

/// Releases a stage for a consumer's warp. If the block is `paired`, a stage is empty once both have.
class ConsumerRelease {
 public:
  WOOTZ_DEVICE ConsumerRelease(const Pipeline& pipeline, bool paired)
      : first_(uniform(pipeline.empty(0).address)),
        releases_(pipeline.releases()),
        paired_(paired),
        elsewhere_(paired ? cluster::remote(pipeline.stage(0), 1 - blockIdx.x % 2) - pipeline.stage(0) : 0) {}

  WOOTZ_DEVICE void operator()(int slot) const {
    const Barrier empty{first_ + 2 * slot * Barrier::kBytes};
    __syncwarp();
    if (releases_) empty.arrive();
    if (releases_ && paired_) cluster::signal(empty.address + elsewhere_);
  }

  /// Before the warp exits, because the other block may still signal this one.
  WOOTZ_DEVICE void finish() const {
    __syncwarp();
    if (paired_) cluster::arrive(), cluster::wait();
  }

 private:
  const SharedAddress first_;
  const bool releases_, paired_;
  const SharedAddress elsewhere_;
};

}  // namespace wootz
