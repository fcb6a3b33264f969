// Flash attention on `mma.sync`, for every card. Decoding is bound by reading the cache, prefill by the tensor cores.
//
// A block has a warp for each 16 rows of its tile, so a decoding block is a lone warp, and an SM holds several that
// hide one another's waits. Queries stay in registers. Where a warp could not hold a row's sums, several take a slice
// of the columns each, and add up their scores through shared memory.
#pragma once

#include <array>

#include "core/ring_layout.h"
#include "device/pdl.cuh"
#include "ops/attention/fold.cuh"
#include "ops/attention/tile.cuh"
#include "ops/attention/walk.cuh"

namespace wootz {

/// Rows are padded with zeros to kDim and kValueDim.
template <class T, class Cached, int kDim, int kValueDim, int kSlices, Order kSummed>
class MmaBlock {
 public:
  static constexpr Order kOrder = kSummed;
  /// Only a latent cache, whose values are the beginnings of its keys, is wide enough to slice.
  static constexpr bool kLatent = kSlices > 1, kFp8 = sizeof(Cached) == 1;
  static constexpr int kKeys = kWarp, kMostWarps = kLatent ? 2 * kSlices : 4;
  static_assert(kKeys == kRunStepKeys);

 private:
  using Tile = RowTile<kKeys>;
  static constexpr int kKeyBytes = kDim * sizeof(Cached), kValueBytes = kValueDim * sizeof(Cached);
  static constexpr int kValuesAt = kLatent ? 0 : Tile::bytes(kKeyBytes);
  static constexpr int kStages = 2, kStageBytes = Tile::bytes(kKeyBytes) + (kLatent ? 0 : Tile::bytes(kValueBytes));

  /// The queries of each 8 rows come before the stages. The slices' scores replace them.
  using QueryTile = RowTile<8>;
  static constexpr int kQueryBytes = QueryTile::bytes(2 * kDim);

  // A slice's, in sixteens of columns.
  static constexpr int kDepth = kDim / kSlices / 16, kWidth = kValueDim / kSlices / 16;

  /// Unless registers would spill.
  static constexpr bool kHoldsQueries = kLatent || kDepth + kWidth < (kOrder == Order::free ? 32 : 16);

  /// The merge, and behind it the next weights, may start when so many are left.
  static constexpr int kLastSteps = 4;

  using Scores = float[kKeys / 2];
  using Sums = float[kWidth * 8];

 public:
  static constexpr int warps(int rows) { return ceil_div(rows, kWarpRows) * kSlices; }
  static constexpr int shared_memory(int rows) { return rows / 8 * kQueryBytes + kStages * kStageBytes; }

  WOOTZ_DEVICE MmaBlock(const AttentionParams<T>& params, const Piece& piece)
      : p(params),
        piece(piece),
        warp(warp_index()),
        slice(warp % kSlices),
        warp_row(warp / kSlices * kWarpRows),
        own_queries{uniform(dynamic_shared_memory()) + warp_row / 8 * kQueryBytes},
        memory(own_queries.address + (p.schedule.team.rows - warp_row) / 8 * kQueryBytes) {}

  /// `describe()` completes the piece, which may be the block's last. In runs it may fill several `slots`.
  template <class Describe>
  WOOTZ_DEVICE void run(Describe describe, bool is_last, int slots) {
    // A lap of the ring is requested before the first step, and a stage again as soon as it has been read.
    ahead = uniform(piece.first_key<kKeys>());
    entry = piece.look_up(p.pages, ahead + lane_index());
    int steps = uniform(piece.steps<kKeys>());
    if (steps > 0) fetch_queries();
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) fetch(stage, stage < steps);
    describe();
    const float out_scale = kLatent ? 1 : p.out.load_scale();
    Softmax<T> softmax(p, piece, warp_row);
    [[maybe_unused]] Fold<T, kWidth * 8> fold(p, piece);
    Sums sums = {};
    const bool works = kLatent || warp_row < uniform(piece.rows);  // Slices meet at a barrier of all warps.
    if (kHoldsQueries && steps > 0) {
      await_stage();
#pragma unroll
      for (int i = 0; i < kDepth; ++i) queries[kHoldsQueries ? i : 0] = load_query(i);
    }

    int stage = 0;
    auto step_until = [&](int left) {
#pragma unroll 1
      for (; steps > left; --steps) {
        if (is_last && steps <= kLastSteps) pdl::release();
        await_stage();
        if (works) {
          Scores scores = {};
          multiply_keys(scores, keys_of(stage));
          if constexpr (kLatent) add_slices(scores);
          softmax.admit(scores, ahead - kStages * kKeys, [&](RowFactors shrink) { shrink.apply(sums); });
          softmax.weigh(scores);
          multiply_values(sums, scores, values_of(stage));
        }
        __syncthreads();
        fetch(stage, steps > kStages);
        stage = (stage + 1) % kStages;
        if (kOrder == Order::in_runs && works && fold.closes(softmax, ahead - kStages * kKeys)) fold.take(sums);
      }
    };

    const float* scale = kLatent ? nullptr : &out_scale;
    if constexpr (kOrder == Order::in_runs) {
#pragma unroll 1
      while (slots-- > 0) {
        step_until(fold.steps_of_last(slots));
        fold.template store<kFp8>(warp_row, slice * kWidth * 16, slice == 0, scale);
      }
    } else {
      step_until(0);
      store_rows<kFp8>(p, piece, warp_row, slice * kWidth * 16, sums, softmax.finish(slice == 0), scale);
    }
  }

 private:
  WOOTZ_DEVICE Tile keys_of(int stage) const { return {memory + stage * kStageBytes}; }
  WOOTZ_DEVICE Tile values_of(int stage) const { return {memory + stage * kStageBytes + kValuesAt}; }

  WOOTZ_DEVICE void await_stage() const {
    await_copies<kStages - 1>();
    __syncthreads();
  }

  WOOTZ_DEVICE void fetch(int stage, bool needed) {
    if (needed) {
      const Slot slot = p.pages.slot(entry);
      const uint32_t key = p.index_of(p.k, slot, piece.kv_head), value = p.index_of(p.v, slot, piece.kv_head);
      entry = piece.look_up(p.pages, ahead + kKeys + lane_index());
      copy_shares<kSlices>(stage, key, value);
    }
    commit_copies();
    ahead += kKeys;
  }

  /// For blocks of kWarps or more.
  template <int kWarps>
  WOOTZ_DEVICE void copy_shares(int stage, uint32_t key, uint32_t value) const {
    if constexpr (kWarps < kMostWarps) {
      if (blockDim.x > kWarps * kWarp) return copy_shares<2 * kWarps>(stage, key, value);
    }
    constexpr int kCount = kKeys / kWarps;
    const Eviction eviction = p.schedule.reads_once ? Eviction::first : Eviction::normal;
    const int first = kWarps > 1 ? warp * kCount : 0;
    const SharedAddress to = keys_of(stage).copy_target(first);
    copy_rows<kCount, kKeyBytes, Tile::kPanelBytes, kFp8>(p.k, key, first, to, eviction);
    if constexpr (!kLatent)
      copy_rows<kCount, kValueBytes, Tile::kPanelBytes, kFp8>(p.v, value, first, to + kValuesAt, eviction);
  }

  /// Which sixteen of a key's columns is the slice's i-th. It has those of its values, and a share of the rest.
  WOOTZ_DEVICE int sixteen(int i) const {
    return i < kWidth ? slice * kWidth + i : kSlices * kWidth + slice * (kDepth - kWidth) + i - kWidth;
  }

  /// From a warp's first 8 queries to its others. A tile of 8 rows has the same twice.
  WOOTZ_DEVICE int to_lower_queries() const { return p.schedule.team.rows > 8 ? kQueryBytes : 0; }

  WOOTZ_DEVICE void fetch_queries() const {
    constexpr int kCount = kLatent ? kWarpRows / kSlices : 8, kFirst = kLatent ? kValueDim : kDim;
    const int end = min((slice + 1) * kWarpRows / kSlices, p.schedule.team.rows);
#pragma unroll 1
    for (int first = slice * kCount; first < end; first += kCount) {
      const int row = warp_row + first + lane_index() % kCount;
      const SharedAddress to = QueryTile{own_queries.address + first / 8 * kQueryBytes}.copy_target(first % 8);
      copy_rows<kCount, 2 * kFirst, QueryTile::kPanelBytes>(p.q, p.index_of(p.q, piece, row), 0, to);
      if constexpr (kLatent) {
        copy_rows<kCount, 2 * (kDim - kFirst), QueryTile::kPanelBytes>(p.q_rope, p.index_of(p.q_rope, piece, row), 0,
                                                                       to + QueryTile::bytes(2 * kFirst));
      }
    }
  }

  /// A lane gets four neighbouring values of an FP8 key, so it takes the same of the query.
  WOOTZ_DEVICE uint4 load_query(int i) const {
    const int lane = lane_index();
    if constexpr (!kFp8)
      return load_matrices(own_queries.at(lane % 8, 2 * sixteen(i) + lane / 16) + lane / 8 % 2 * to_lower_queries());
    const SharedAddress at = own_queries.at(lane / 4, 2 * sixteen(i) + lane / 2 % 2) + lane % 2 * 8;
    const uint2 upper = shared<uint2>(at), lower = shared<uint2>(at + to_lower_queries());
    return {upper.x, lower.x, upper.y, lower.y};
  }

  WOOTZ_DEVICE void multiply_keys(Scores& scores, Tile keys) const {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const uint4 query = kHoldsQueries ? queries[kHoldsQueries ? i : 0] : load_query(i);
      if constexpr (kFp8) {
        const auto k = bit_cast<std::array<uint32_t, 4>>(load_matrices(keys.at(lane, sixteen(i))));
#pragma unroll
        for (int j = 0; j < 4; ++j) mma<T>(scores + 4 * j, query, widen<T, 0, 1>(k[j]), widen<T, 2, 3>(k[j]));
      } else {
#pragma unroll
        for (int key = 0; key < kKeys; key += 16) {
          const uint4 k = load_matrices(keys.at(key + lane / 16 * 8 + lane % 8, 2 * sixteen(i) + lane / 8 % 2));
          mma<T>(scores + key / 2, query, k.x, k.y);
          mma<T>(scores + key / 2 + 4, query, k.z, k.w);
        }
      }
    }
  }

  /// Every slice adds in the same order, so all get the same weights.
  WOOTZ_DEVICE void add_slices(Scores& scores) const {
    auto place = [&](int of, int i) {
      return own_queries.address + (of * kKeys / 2 + i) * kWarp * sizeof(float) + lane_index() * sizeof(float4);
    };
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 4) {
      store_four(place(slice, i), {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]});
    }
    __syncthreads();
#pragma unroll
    for (int other = 0; other < kSlices; ++other) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; i += 4) {
        const auto part = bit_cast<std::array<float, 4>>(float4(shared<float4>(place(other, i))));
        for (int j = 0; j < 4; ++j) scores[i + j] = other ? scores[i + j] + part[j] : part[j];
      }
    }
  }

  WOOTZ_DEVICE void multiply_values(Sums& sums, const Scores& scores, Tile values) const {
    const int lane = lane_index();
    const uint4 weights[2] = {weights_operand<T>(scores), weights_operand<T>(scores + 8)};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if constexpr (kFp8) {
        // A register has two columns of two keys.
        const auto v = bit_cast<std::array<uint32_t, 4>>(load_matrices_transposed(values.at(lane, sixteen(i))));
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          mma<T>(sums + 8 * i, weights[j], widen<T, 0, 2>(v[2 * j]), widen<T, 0, 2>(v[2 * j + 1]));
          mma<T>(sums + 8 * i + 4, weights[j], widen<T, 1, 3>(v[2 * j]), widen<T, 1, 3>(v[2 * j + 1]));
        }
      } else {
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const uint4 v = load_matrices_transposed(values.at(16 * j + lane % 16, 2 * sixteen(i) + lane / 16));
          mma<T>(sums + 8 * i, weights[j], v.x, v.y);
          mma<T>(sums + 8 * i + 4, weights[j], v.z, v.w);
        }
      }
    }
  }

  const AttentionParams<T>& p;
  const Piece& piece;
  const int warp, slice, warp_row;
  const QueryTile own_queries;
  const SharedAddress memory;  ///< Of the stages.
  uint4 queries[kHoldsQueries ? kDepth : 1];
  int ahead;               ///< The first key that has not been requested.
  PageTable::Entry entry;  ///< Of this lane's key in that step.
};

template <class T, class Block>
__global__ void __launch_bounds__(Block::kMostWarps* kWarp, 1)
    mma_attention_kernel(const __grid_constant__ AttentionParams<T> p) {
  Walk</*kClaims=*/false, std::conditional_t<Block::kOrder == Order::free, Share, Deal>> walk(p);
  warm_parameters(p);
  pdl::wait();
  Piece piece;
#pragma unroll 1
  for (bool found = walk.begin(piece); found || walk.next(piece); found = false) {
    Block(p, piece).run([&] { walk.describe(piece); }, walk.is_ending(), walk.slots());
  }
}

template <class T, class Block>
void launch_mma_blocks(Context& context, const Attention& a, const Pass& pass) {
  constexpr int kSchedulers = 4;  // Of an SM.
  const DeviceInfo& device = context.info();
  int rows = pass.balanced ? 8 : kLeastRows;
  while (rows < pass.rows && Block::warps(2 * rows) <= Block::kMostWarps &&
         Block::shared_memory(2 * rows) <= device.shared_memory) {
    rows *= 2;
  }
  // CUDA keeps 1 KiB for each block, those of the merge too.
  const int64_t fitting = (device.shared_memory - 7 * kKiB) / (Block::shared_memory(rows) + kKiB);
  int64_t sm_blocks = clamp<int64_t>(fitting, 1, kSmBlocks / Block::warps(rows));
  if (sm_blocks > kSchedulers) sm_blocks -= sm_blocks % kSchedulers;  // Lone warps that share one are slower.
  const int least_memory = pass.balanced ? shared_memory_to_admit(sm_blocks, device) : 0;
  const Team team{.rows = rows,
                  .keys = Block::kKeys,
                  .blocks = static_cast<int>(sm_blocks * device.sms),
                  .overhead = 1,
                  .split_cost = 2,
                  .least = pass.balanced ? 1 + Block::kLatent : 8,
                  .interleaves = Block::kFp8,
                  .order = Block::kOrder};
  const AttentionParams<T> params(a, schedule_of(a, pass, team));
  const Grid grid{.blocks = params.schedule.blocks,
                  .threads = Block::warps(rows) * kWarp,
                  .shared_memory = std::max(Block::shared_memory(rows), least_memory)};
  launch_pass<mma_attention_kernel<T, Block>>(context, a, grid, params);
}

template <Order kOrder, int kDim, int kValueDim, int kSlices = 1>
void launch_mma_pass(Context& context, const Attention& a, const Pass& pass) {
  with_16bit_type(a.q.dtype, [&]<class T>() {
    with_cached_type<T>(a.k_cache, [&]<class Cached>() {
      launch_mma_blocks<T, MmaBlock<T, Cached, kDim, kValueDim, kSlices, kOrder>>(context, a, pass);
    });
  });
}

}  // namespace wootz
