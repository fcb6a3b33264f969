// Flash attention on `mma.sync`, for every card. Decoding is bound by reading the cache, prefill by the tensor cores.
//
// A block has a warp for each 16 rows of its tile, so a decoding block is a lone warp, and an SM holds several that
// hide one another's waits. Queries stay in registers. Where a warp could not hold a row's accumulators, several take a
// slice of the columns each, and add up their scores through shared memory. In a long prefill a warp has two bands of
// 16 rows, which share its reads of keys and values.
#pragma once

#include <array>

#include "attention/kv_loader.cuh"
#include "attention/scheduler.cuh"
#include "attention/softmax.cuh"
#include "attention/step_products.cuh"
#include "core/pipeline_layout.h"

namespace wootz {

/// Rows are padded with zeros to kDim and kValueDim.
template <class T, class Cached, int kDim, int kValueDim, int kSlices, Order kSplitOrder, int kBands = 1,
          class Cta = OwnLaunch>
class MmaBlock {
 public:
  static constexpr Order kOrder = kSplitOrder;
  /// A latent cache's values are the beginnings of its keys.
  static constexpr bool kSliced = kSlices > 1, kLatent = kSliced && kDim > kValueDim, kFp8 = sizeof(Cached) == 1;
  static constexpr int kMostWarps = kSliced ? 2 * kSlices : 4, kFewestWarps = kBands > 1 ? kMostWarps : kSlices;
  static constexpr bool kDecodes = kBands == 1;
  static constexpr int kMostStages = kSliced || kBands > 1 ? 3 : 2;
  using Loader = KvLoader<Cta, kDim * sizeof(Cached), kLatent ? 0 : kValueDim * sizeof(Cached), kFp8, kFewestWarps,
                          kMostWarps, kMostStages>;
  static constexpr int kKeys = Loader::kKeys;
  static_assert(kKeys == kFixedStepKeys && (kBands == 1 || (!kSliced && !kFp8 && kOrder == Order::free)));

 private:
  /// The queries of each 8 rows come before the stages. The slices' scores replace them.
  using QueryTile = RowTile<8>;
  static constexpr int kQueryBytes = QueryTile::bytes(2 * kDim);

  // A slice's, in sixteens of columns.
  static constexpr int kDepth = kDim / kSlices / 16, kWidth = kValueDim / kSlices / 16;

  /// Unless registers would spill.
  static constexpr bool kHoldsQueries = kSliced || kBands * (kDepth + kWidth) < (kOrder == Order::free ? 32 : 16);
  static constexpr int kHeld = kHoldsQueries ? kBands * kDepth : 1;
  static constexpr int kUnrolledDepth = kBands > 1 && kDepth > 8 ? 4 : kDepth;

  /// The combine, and behind it the next weights, may start when so many are left.
  static constexpr int kLastSteps = 4;

  using Products = StepProducts<T, kFp8, kWidth, kBands>;
  using Scores = typename Products::Scores;
  using Accumulators = typename Products::Accumulators;

 public:
  static constexpr int warps(int rows) { return ceil_div(rows, kBands * kWarpRows) * kSlices; }
  static constexpr int stages_at(int rows) { return rows / 8 * kQueryBytes; }
  static constexpr int shared_memory(int rows, int stages = 2) { return stages_at(rows) + Loader::bytes(stages); }

  WOOTZ_DEVICE MmaBlock(Cta cta, const AttentionParams<T>& params, const WorkTile& work)
      : cta(cta),
        p(params),
        work(work),
        warp(warp_index()),
        slice(warp % kSlices),
        warp_row(warp / kSlices * kBands * kWarpRows),
        own_queries{uniform(cta.shared_memory()) + warp_row / 8 * kQueryBytes} {}

  /// `describe()` completes the work tile, which may be the block's last. With fixed splits it may fill several
  /// `slots`.
  template <class Describe>
  WOOTZ_DEVICE void run(Loader& loader, Describe describe, bool is_last, int slots) {
    int steps = uniform(work.steps<kKeys>());
    loader.begin(work, steps, [&] {
      if (steps > 0) fetch_queries();
    });
    describe();
    const float out_scale = kLatent ? 1 : p.out.load_scale();
    Softmax<T, kBands == 1> softmax[2] = {{p, work, warp_row}, {p, work, warp_row + kWarpRows}};
    [[maybe_unused]] FixedAccumulator<T, kWidth * 8> fixed(p, work);
    Accumulators acc[kBands] = {};
    // Slices meet at a barrier of all warps, and two bands leave no register for the test.
    const bool works = kSliced || kBands > 1 || warp_row < uniform(work.rows);
    if (steps > 0) loader.await_threads();
    if (kHoldsQueries && steps > 0) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) queries[i] = load_query(i / kBands, i % kBands);
      if (kSliced) cta.sync();
    }

    auto columns = [&](int i) { return sixteen(i); };
    auto step_until = [&](int left) {
#pragma unroll 1
      for (; steps > left; --steps) {
        if (is_last && steps <= kLastSteps) cta.release();
        loader.await();
        if (works) {
          Scores scores[kBands] = {};
          Products::template of_keys<kDepth, kUnrolledDepth>(scores, loader.keys(), columns, [&](int i, int band) {
            return kHoldsQueries ? queries[(i * kBands + band) % kHeld] : load_query(i, band);
          });
          if constexpr (kSliced) add_slices(scores[0]);
#pragma unroll
          for (int band = 0; band < kBands; ++band)
            softmax[band].admit(scores[band], loader.first_key(), [&](RowFactors shrink) { shrink.apply(acc[band]); });
#pragma unroll
          for (int band = 0; band < kBands; ++band) softmax[band].exponentiate(scores[band]);
          Products::of_values(acc, scores, loader.values(), columns);
        }
        loader.advance(work, steps);
      }
    };

    const float* scale = kLatent ? nullptr : &out_scale;
    if constexpr (kOrder == Order::fixed) {
#pragma unroll 1
      while (slots-- > 0) {
#pragma unroll 1
        for (const int left = fixed.steps_of_last(slots); steps > left;) {
          step_until(fixed.steps_after_split());
          fixed.close(softmax[0]);
          fixed.take(acc[0]);
        }
        fixed.template store<kFp8>(warp_row, slice * kWidth * 16, slice == 0, scale);
      }
    } else {
      step_until(0);
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        store_rows<kFp8>(p, work, warp_row + band * kWarpRows, slice * kWidth * 16, acc[band],
                         softmax[band].finish(slice == 0), scale);
      }
    }
  }

 private:
  /// Which sixteen of a key's columns is the slice's i-th. It has those of its values, and a share of the rest.
  WOOTZ_DEVICE int sixteen(int i) const {
    return i < kWidth ? slice * kWidth + i : kSlices * kWidth + slice * (kDepth - kWidth) + i - kWidth;
  }

  /// From a warp's first 8 queries to its others. A tile of 8 rows has the same twice.
  WOOTZ_DEVICE int to_lower_queries() const { return kBands > 1 || p.schedule.config.rows > 8 ? kQueryBytes : 0; }

  WOOTZ_DEVICE void fetch_queries() const {
    constexpr int kCount = kSliced ? kWarpRows / kSlices : 8, kFirst = kLatent ? kValueDim : kDim;
    const int end = min((slice + 1) * kBands * kWarpRows / kSlices, p.schedule.config.rows);
#pragma unroll 1
    for (int first = slice * kCount; first < end; first += kCount) {
      const int row = warp_row + first + lane_index() % kCount;
      const SharedAddress to = QueryTile{own_queries.address + first / 8 * kQueryBytes}.copy_target(first % 8);
      copy_rows<kCount, 2 * kFirst, QueryTile::kPanelBytes>(p.q, p.index_of(p.q, work, row), 0, to);
      if constexpr (kLatent) {
        copy_rows<kCount, 2 * (kDim - kFirst), QueryTile::kPanelBytes>(p.q_rope, p.index_of(p.q_rope, work, row), 0,
                                                                       to + QueryTile::bytes(2 * kFirst));
      }
    }
  }

  /// A lane gets four neighbouring values of an FP8 key, so it takes the same of the query.
  WOOTZ_DEVICE uint4 load_query(int i, int band) const {
    const int lane = lane_index();
    if constexpr (!kFp8) {
      const SharedAddress own = own_queries.at(lane % 8, lane / 16) + lane / 8 % 2 * to_lower_queries();
      return load_matrices(QueryTile::beside(own, 2 * sixteen(i)) + 2 * band * kQueryBytes);
    }
    const SharedAddress at = own_queries.at(lane / 4, 2 * sixteen(i) + lane / 2 % 2) + lane % 2 * 8;
    const uint2 upper = shared<uint2>(at), lower = shared<uint2>(at + to_lower_queries());
    return {upper.x, lower.x, upper.y, lower.y};
  }

  /// Every slice adds in the same order, so all get the same probabilities.
  WOOTZ_DEVICE void add_slices(Scores& scores) const {
    auto place = [&](int of, int i) {
      return own_queries.address + (of * kKeys / 2 + i) * kWarp * sizeof(float) + lane_index() * sizeof(float4);
    };
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 4) {
      store_four(place(slice, i), {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]});
    }
    cta.sync();
#pragma unroll
    for (int other = 0; other < kSlices; ++other) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; i += 4) {
        const auto partial = bit_cast<std::array<float, 4>>(float4(shared<float4>(place(other, i))));
        for (int j = 0; j < 4; ++j) scores[i + j] = other ? scores[i + j] + partial[j] : partial[j];
      }
    }
  }

  const Cta cta;
  const AttentionParams<T>& p;
  const WorkTile& work;
  const int warp, slice, warp_row;
  const QueryTile own_queries;
  uint4 queries[kHeld];
};

/// A block's work tiles of a pass.
template <class Block, class Cta, class T>
WOOTZ_DEVICE void attend_with_mma(Cta cta, const MmaParams<T>& p) {
  using Decoding = std::conditional_t<Block::kOrder == Order::free, BalancedScheduler, FixedScheduler>;
  std::conditional_t<Block::kDecodes, PassScheduler</*kClaims=*/false, Decoding>, QueueScheduler</*kClaims=*/false>>
      scheduler(cta, p);
  typename Block::Loader loader(cta, p, uniform(cta.shared_memory()) + Block::stages_at(p.schedule.config.rows));
  warm_parameters<AttentionParams<T>>(p);
  cta.wait();
  WorkTile work;
#pragma unroll 1
  for (bool found = scheduler.begin(work); found || scheduler.next(work); found = false) {
    Block(cta, p, work)
        .run(
            loader, [&] { scheduler.describe(work); }, scheduler.is_ending(), scheduler.slots());
  }
}

template <class T, class Block>
__global__ void __launch_bounds__(Block::kMostWarps* kWarp, 1)
    mma_attention_kernel(const __grid_constant__ MmaParams<T> p) {
  attend_with_mma<Block>(OwnLaunch{}, p);
}

/// How many an SM holds. CUDA keeps 1 KiB for each, and for those of the combine.
template <class Block>
int64_t mma_blocks_of_sm(const DeviceInfo& device, int rows, int stages = 2) {
  constexpr int kSchedulers = 4;
  const int64_t fitting = (device.shared_memory - 7 * kKiB) / (Block::shared_memory(rows, stages) + kKiB);
  const int64_t blocks = std::min<int64_t>(fitting, kSmBlocks / Block::warps(rows));
  return blocks > kSchedulers ? blocks - blocks % kSchedulers : blocks;  // Lone warps that share one are slower.
}

template <class T, class Block>
void launch_mma_blocks(Context& context, const Attention& a, const Pass& pass) {
  const DeviceInfo& device = context.info();
  int rows = pass.balanced ? 8 : kLeastRows;
  while (rows < pass.rows && Block::warps(2 * rows) <= Block::kMostWarps &&
         Block::shared_memory(2 * rows) <= device.shared_memory) {
    rows *= 2;
  }
  const int64_t sm_blocks = std::max<int64_t>(mma_blocks_of_sm<Block>(device, rows), 1);
  int stages = mma_blocks_of_sm<Block>(device, rows, Block::kMostStages) == sm_blocks ? Block::kMostStages : 2;
  if (Block::shared_memory(rows) > device.shared_memory) stages = Block::Loader::kFewestStages;
  const int least_memory = pass.balanced ? shared_memory_to_admit(sm_blocks, device) : 0;
  const KernelConfig config{.rows = rows,
                            .keys = Block::kKeys,
                            .blocks = static_cast<int>(sm_blocks * device.sms),
                            .overhead = 1,
                            .split_cost = 2,
                            .least = pass.balanced ? 1 + Block::kSliced : 8,
                            .interleaves = Block::kFp8,
                            .order = Block::kOrder};
  const bool uses_tma = Block::Loader::kSuitsTma && (device.features & feature::bulk_copy);
  const MmaParams<T> params{
      {a, schedule_of(a, pass, config)}, stages, uses_tma ? CacheDescriptors(a, Block::kKeys) : CacheDescriptors()};
  const Grid grid{.blocks = params.schedule.blocks,
                  .threads = Block::warps(rows) * kWarp,
                  .shared_memory = std::max(Block::shared_memory(rows, stages), least_memory)};
  launch_pass<mma_attention_kernel<T, Block>>(context, a, grid, params);
}

template <Order kOrder, int kDim, int kValueDim>
void launch_mma_pass(Context& context, const Attention& a, const Pass& pass) {
  constexpr int kSlices = kValueDim > 256 ? 4 : 1;
  with_16bit_type(a.q.dtype, [&]<class T>() {
    with_cached_type<T>(a.k_cache, [&]<class Cached>() {
      if constexpr (kOrder == Order::free && std::is_same_v<T, Cached> && kValueDim <= 128) {
        // Cards that hold only one such block have slow tensor cores, which one band keeps busy.
        using Tall = MmaBlock<T, Cached, kDim, kValueDim, kSlices, kOrder, /*kBands=*/2>;
        constexpr int kRows = 2 * kWarpRows * Tall::kMostWarps;
        if (!pass.balanced && pass.rows >= kRows && !a.transforms_scores() &&
            mma_blocks_of_sm<Tall>(context.info(), kRows) > 1)
          return launch_mma_blocks<T, Tall>(context, a, pass);
      }
      launch_mma_blocks<T, MmaBlock<T, Cached, kDim, kValueDim, kSlices, kOrder>>(context, a, pass);
    });
  });
}

}  // namespace wootz
