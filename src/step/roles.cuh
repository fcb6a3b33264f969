// The three kinds of warp in a block of the persistent kernel, and the two pipelines between them. Each goes through
// all the phases at its own pace.
#pragma once

#include "device/pipeline.cuh"
#include "device/reduce.cuh"
#include "step/mail.cuh"
#include "step/phases.h"

namespace wootz::persistent {

inline constexpr int kConsumerThreads = kConsumers * kWarp, kThreads = kConsumerThreads + 2 * kWarp;

struct Role {
  const Schedule& s;
  const SharedAddress memory = dynamic_shared_memory();
  const Pipeline stages{s.stages, memory}, sums{s.sums, memory + s.sums_offset};
  const int block = blockIdx.x, blocks = gridDim.x, lane = lane_index();

  WOOTZ_DEVICE Choices& choices() const { return shared<Choices>(memory + s.choices_offset); }

  WOOTZ_DEVICE SharedAddress header_of(int slot) const {
    return memory + s.headers_offset + slot * sizeof(StageHeader);
  }

  /// By all the block's warps, once the finisher has written their ids.
  WOOTZ_DEVICE static void await_choices() { sync_named<2>(kThreads); }

  /// Their weights come later, and only the producer waits for them.
  WOOTZ_DEVICE static void publish_weights() { arrive_named(3, 2 * kWarp); }
  WOOTZ_DEVICE static void await_weights() { sync_named<3>(2 * kWarp); }
};

/// Loads weights and keys as far ahead as the pipeline holds them, whatever phase they belong to. All its lanes arrive
/// for each stage.
class Producer : public Role {
 public:
  int window = kWindow;

  WOOTZ_DEVICE explicit Producer(const Schedule& schedule) : Role{schedule} {}

  struct Stage {
    SharedAddress address, header;
    Barrier full;

    WOOTZ_DEVICE void copy(SharedAddress to, const void* from, int bytes) const {
      full.expect(bytes), copy_bulk(to, from, bytes, full, Eviction::first);
    }
  };

  /// `copy(stage)` starts bulk copies, in one lane.
  template <class Copy>
  WOOTZ_DEVICE void fill_by_tma(Copy copy) {
    const Stage stage{acquire(), header_of(at_.slot), stages.full(at_.slot)};
    reclaim_shared();
    if (elect()) copy(stage);
    __syncwarp();
    stage.full.arrive(), stages.advance(at_);
  }

  /// `copy(stage)` starts each lane's `cp.async`.
  template <class Copy>
  WOOTZ_DEVICE void fill_by_lanes(Copy copy) {
    copy(acquire());
    stages.full(at_.slot).arrive_after_copies(), stages.advance(at_);
  }

  /// Brings into L2 what other warps will load when they can least wait for it.
  WOOTZ_DEVICE void prefetch(const char* from, int bytes) const {
    if (from && elect()) prefetch_to_l2(from, bytes, Eviction::normal);
    __syncwarp();
  }

  /// Whether the consumers are done with all that it has loaded.
  WOOTZ_DEVICE bool has_been_overtaken() const {
    const bool wraps = at_.slot == 0;
    return uniform(stages.empty((wraps ? s.stages.stages : at_.slot) - 1).has_ended(at_.parity ^ wraps));
  }

 private:
  WOOTZ_DEVICE SharedAddress acquire() {
#pragma unroll 1
    for (; under_way_ >= window; --under_way_) stages.full(oldest_.slot).wait(oldest_.parity), stages.advance(oldest_);
    ++under_way_;
    stages.empty(at_.slot).wait(at_.parity ^ 1);
    return stages.stage(at_.slot);
  }

  PipelineState at_, oldest_;
  int under_way_ = 0;
};

/// Receives a phase's input, and multiplies.
template <class T>
class Consumer : public Role {
 public:
  const int warp = warp_index();

  WOOTZ_DEVICE explicit Consumer(const Schedule& schedule) : Role{schedule} {
    __builtin_assume(warp >= 0 && warp < kConsumers);
  }

  WOOTZ_DEVICE static void sync() { sync_named(kConsumerThreads); }

  /// The present stage, or one so many after it.
  WOOTZ_DEVICE SharedAddress await_stage(int ahead = 0) const {
    PipelineState at = at_;
    for (; ahead > 0; --ahead) stages.advance(at);
    return stages.full(at.slot).wait(at.parity), stages.stage(at.slot);
  }
  WOOTZ_DEVICE const StageHeader& header() const { return shared<StageHeader>(header_of(at_.slot)); }
  WOOTZ_DEVICE void release_stage() { stages.release(at_.slot), stages.advance(at_); }

  /// `store(address)` leaves this warp's addends of a result's 32 sums there.
  template <class Store>
  WOOTZ_DEVICE void hand_over(Store store) {
    sums.empty(sums_at_.slot).wait(sums_at_.parity ^ 1);
    store(sums.stage(sums_at_.slot) + warp * kWarpTileRows * sizeof(float));
    arrive_as_warp(sums.full(sums_at_.slot), sums.layout.releasing_lanes > 1);
    sums.advance(sums_at_);
  }

  /// It lies in swizzled lines.
  WOOTZ_DEVICE SharedAddress x() const { return memory + s.x_offset; }
  WOOTZ_DEVICE uint4& x_vector(unsigned vector) const { return shared<uint4>(x() + swizzled(vector / 8, vector % 8)); }

  /// Once it is FP8, a K block has only the first of its two lines.
  WOOTZ_DEVICE SharedAddress x_codes(int k_block) const { return x() + 2 * k_block * kRowBytes; }
  WOOTZ_DEVICE float& x_scale(int k_block) const { return shared<float>(memory + s.x_scales_offset + 4 * k_block); }
  WOOTZ_DEVICE Statistics& statistics() const { return shared<Statistics>(memory + s.statistics_offset); }

 private:
  PipelineState at_, sums_at_;
};

/// Adds up the consumers' sums, applies the epilogue and sends the results. It loads all else while it waits for them.
template <class T>
class Finisher : public Role {
 public:
  /// Of a result. The upper lanes repeat the lower.
  const int pair = lane % kWarpTilePairs;

  WOOTZ_DEVICE explicit Finisher(const Schedule& schedule) : Role{schedule} {}

  /// That pair's, of the next result.
  WOOTZ_DEVICE float2 take_sums() {
    const SharedAddress own = sums.stage(at_.slot) + pair * sizeof(float2);
    sums.full(at_.slot).wait(at_.parity);
    float2 of_warps[kConsumers];
    for (int i = 0; i < kConsumers; ++i) of_warps[i] = shared<float2>(own + i * kWarpTileRows * sizeof(float));
    for (int apart = kConsumers / 2; apart > 0; apart /= 2) {
      for (int i = 0; i < apart; ++i) of_warps[i].x += of_warps[i + apart].x, of_warps[i].y += of_warps[i + apart].y;
    }
    pin(of_warps[0].x), pin(of_warps[0].y);  // They have been read before they are released.
    sums.release(at_.slot), sums.advance(at_);
    return of_warps[0];
  }

  /// As the 32 values of a vector's result-th warp tile.
  WOOTZ_DEVICE void send_pairs(char* vector, int result, float2 values) const {
    send(lane < kWarpTilePairs, vector + (result * kWarpTilePairs + pair) * 4, make_pair<T>(values.x, values.y));
  }

 private:
  PipelineState at_;
};

}  // namespace wootz::persistent
