// The three kinds of warp in a block of the persistent kernel, and the two pipelines between them. Each goes through
// all the phases at its own pace.
#pragma once

#include "device/pipeline.cuh"
#include "device/reduce.cuh"
#include "epilogue/norm.h"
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

  /// By all the block's warps, once one of them has written those.
  WOOTZ_DEVICE static void await_choices() { sync_named<2>(kThreads); }
};

/// Loads weights and keys as far ahead as the pipeline holds them, whatever phase they belong to. All its lanes arrive
/// for each stage.
class Producer : public Role {
 public:
  WOOTZ_DEVICE explicit Producer(const Schedule& schedule) : Role{schedule} {}

  /// `copy(stage, barrier)` starts bulk copies of so many bytes, in one lane.
  template <class Copy>
  WOOTZ_DEVICE void fill_by_tma(int bytes, Copy copy) {
    const SharedAddress stage = acquire();
    const Barrier full = stages.full(at_.slot);
    reclaim_shared();
    if (elect()) full.expect(bytes), copy(stage, full);
    __syncwarp();
    full.arrive(), stages.advance(at_);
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
  /// So many stages under way keep memory busy. Polls would queue behind any more.
  static constexpr int kWindow = 2;

  WOOTZ_DEVICE SharedAddress acquire() {
    if (under_way_ < kWindow) {
      ++under_way_;
    } else {
      stages.full(oldest_.slot).wait(oldest_.parity), stages.advance(oldest_);
    }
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

  WOOTZ_DEVICE explicit Consumer(const Schedule& schedule) : Role{schedule} {}

  WOOTZ_DEVICE static void sync() { sync_named(kConsumerThreads); }

  /// The present stage.
  WOOTZ_DEVICE SharedAddress await_stage() const {
    return stages.full(at_.slot).wait(at_.parity), stages.stage(at_.slot);
  }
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

  /// By all consumers.
  WOOTZ_DEVICE void receive_x(const Input& input) const {
    if (!input.mail.data) return;
    sync();  // All are done with the last.
    input.norm_weight ? receive_normalized(input) : receive_plain(input.mail);
    sync();
  }

 private:
  WOOTZ_DEVICE static int vector_of(int i) { return threadIdx.x + i * kConsumerThreads; }

  WOOTZ_DEVICE void receive_plain(const Mail& mail) const {
    constexpr int kBatch = 8;
    const int vectors = mail.bytes / kVectorBytes;
#pragma unroll 1
    for (int first = 0; first < vectors; first += kBatch * kConsumerThreads) {
      const char* own = mail.data + (first + threadIdx.x) * kVectorBytes;
      Letter<4> letters[kBatch];
      for (int i = 0; i < kBatch; ++i)
        letters[i] = {first + vector_of(i) < vectors, own + i * kConsumerThreads * kVectorBytes};
      receive(letters);
      for (int i = 0; i < kBatch; ++i) {
        if (first + vector_of(i) < vectors) x_vector(first + vector_of(i)) = letters[i].as<uint4>();
      }
    }
  }

  /// Every instruction here is on the critical path, so narrow models have fewer.
  template <int kKept = 1>
  WOOTZ_DEVICE void receive_normalized(const Input& input) const {
    using Values = std::array<T, 8>;
    const Mail mail = input.mail;
    const int vectors = mail.bytes / kVectorBytes;
    if constexpr (kKept * kConsumerThreads * 8 < kMostNormalizedColumns) {
      if (vectors > kKept * kConsumerThreads) return receive_normalized<2 * kKept>(input);
    }
    uint4 weights[kKept];
    Letter<4> terms[Mail::kMostTerms][kKept];
    for (int i = 0; i < kKept; ++i) {
      const bool own = vector_of(i) < vectors;
      weights[i] = load_vector_if(own, input.norm_weight + vector_of(i) * kVectorBytes, 0);
      for (int term = 0; term < Mail::kMostTerms; ++term)
        terms[term][i] = {own && term < mail.terms, mail.data + term * mail.bytes + vector_of(i) * kVectorBytes};
    }
    float inverse_width = input.inverse_width, eps = input.eps, offset = input.offset;
    pin(inverse_width), pin(eps), pin(offset);
    receive(terms[0], terms[1], terms[2]);

    Values values[kKept];
    Squares squares;
    for (int i = 0; i < kKept; ++i)
      squares.add<8>(values[i] = bit_cast<Values>(add_terms<T>(terms[0][i], terms[1][i], terms[2][i])));
    const float scale = rsqrtf(total(squares.sum()) * inverse_width + eps);
    for (int i = 0; i < kKept; ++i) {
      const auto factors = bit_cast<Values>(weights[i]);
      const uint4 result =
          make_vector<T>([&](int j) { return float(values[i][j]) * scale * (float(factors[j]) + offset); });
      if (vector_of(i) < vectors) x_vector(vector_of(i)) = result;
    }
  }

  WOOTZ_DEVICE float total(float own) const {
    const SharedAddress of_warps = memory + s.squares_offset;
    own = warp_reduce(own, Sum{});
    if (lane == 0) shared<float>(of_warps + warp * sizeof(float)) = own;
    sync();
    float4 sum = shared<float4>(of_warps);
    for (int i = 1; i < kConsumers / 4; ++i) {
      const float4 next = shared<float4>(of_warps + i * sizeof(float4));
      sum = {sum.x + next.x, sum.y + next.y, sum.z + next.z, sum.w + next.w};
    }
    return (sum.x + sum.y) + (sum.z + sum.w);
  }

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
