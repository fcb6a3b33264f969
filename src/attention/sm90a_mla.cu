// MLA for many heads, on Hopper's `wgmma`. From 128 rows on, the tensor cores are as much a bound as memory is.
//
// The accumulators of 64 rows fill half an SM's registers, so the work is divided by kind. One warpgroup holds the
// queries in registers, and turns keys into probabilities. Two hold half the accumulators each, and run a step behind,
// during the softmax. That leaves shared memory to three stages of keys, and a stage's probabilities replace its rope
// columns, which are no values. No registers are left for a fourth warpgroup, so between their GEMMs one half is the
// scheduler and the other the producer.

#include "attention/kernels.h"
#include "attention/sm90_producer.cuh"
#include "attention/softmax.cuh"

namespace wootz {
namespace {

constexpr int kRows = wgmma::kRows, kKeys = 64;
constexpr int kDim = kLatentDim + kRopeDim, kHalves = 2, kHalfDim = kLatentDim / kHalves;
constexpr int kThreads = (1 + kHalves) * wgmma::kThreads;

using Tile = RowTile<kKeys>;
constexpr int kRopeAt = Tile::bytes(2 * kLatentDim);
static_assert(kRows == kKeys && kKeys == kRopeDim);

/// The first 24 registers cannot be operands, so not all of the queries fit. Their last columns stay in shared memory.
constexpr int kHeldDim = kLatentDim - 16;

/// Tells the halves to go on: past a work tile's queries, then with each step's probabilities, and last to store the
/// results. It has what they must first multiply their accumulators by.
using Factors = StaticPipeline<1, WorkPipeline::kEnd, 2, kRows * sizeof(float)>;

/// A work tile's queries pass through a stage too, before its keys. The softmax's warpgroup fills that itself.
using Tiles = Factors::Next<3, Tile::bytes(2 * kDim)>;

constexpr int kQueryRopeAt = Tiles::kEnd, kQueryRestAt = kQueryRopeAt + Tile::kPanelBytes;
constexpr int kSharedMemory = kQueryRestAt + kRows * 2 * (kLatentDim - kHeldDim);

WOOTZ_DEVICE RowFactors& own_factors(SharedAddress stage) {
  return shared<RowFactors>(stage + threadIdx.x % wgmma::kThreads / 4 * sizeof(RowFactors));
}

WOOTZ_DEVICE int tiles_of(const WorkTile& work) {
  const int steps = uniform(work.steps<kKeys>());
  return steps + (steps > 0);
}

template <class T>
class SoftmaxWarpgroup {
 public:
  WOOTZ_DEVICE SoftmaxWarpgroup(const Sm90Params<T>& params, PipelineMemory memory, int warp)
      : p(params), memory(memory), warp(warp), tiles(memory), factors(memory) {}

  WOOTZ_DEVICE void exponentiate(const WorkTile& work) {
    Softmax<T, /*kMayTransform=*/false> softmax(p, work, warp * kWarpRows);
    if (const int steps = uniform(work.steps<kKeys>())) {
      load_queries(work);
      run_steps(softmax, uniform(work.first_key<kKeys>()), steps);
    }
    own_factors(factors.claim()) = softmax.finish();
    factors.commit();
  }

 private:
  using Scores = float[kKeys / 2];

  template <class Softmax>
  WOOTZ_DEVICE void run_steps(Softmax& softmax, int key, int steps) {
    factors.claim();
#pragma unroll 1
    for (; steps > 0; --steps, key += kKeys) {
      // The tile before is passed on late, unless there is time now.
      const bool in_time = tiles.has_stage();
      if (!in_time) pass_on(), tiles.take();
      const Tile keys{tiles.stage()};
      Scores scores;
      start_scores(scores, keys);
      if (in_time) pass_on();
      const SharedAddress place = factors.claim();
      wgmma::wait<0>();
      wgmma::hold(scores);
      RowFactors shrink = {1, 1};
      softmax.admit(scores, key, [&](RowFactors by) { shrink = by; });
      own_factors(place) = shrink;
      sync_named(wgmma::kThreads);  // The other warps read these keys too.
      softmax.exponentiate(scores);
      store_probs(scores, keys);
      tiles.advance();
    }
    pass_on();
  }

  WOOTZ_DEVICE void pass_on() { publish_shared(), factors.commit(); }

  /// Vector i of the lane's row, for `load_matrices`.
  WOOTZ_DEVICE SharedAddress own_vector(Tile tile, int i) const {
    const SharedAddress first = tile.at(warp * kWarpRows + lane_index() % 16, lane_index() / 16);
    return (first ^ i % kLineVectors * kVectorBytes) + i / kLineVectors * Tile::kPanelBytes;
  }

  /// Meanwhile the halves finish the work tile before.
  WOOTZ_DEVICE void load_queries(const WorkTile& work) {
    const int lane = lane_index(), first = warp * kWarpRows, row = first + lane % kWarpRows;
    const Tile tile{tiles.claim()}, rope{memory.base + kQueryRopeAt};
    copy_rows<kWarpRows, 2 * kLatentDim, Tile::kPanelBytes>(p.q, p.index_of(p.q, work, row), 0,
                                                            tile.copy_target(first));
    copy_rows<kWarpRows, 2 * kRopeDim, Tile::kPanelBytes>(p.q_rope, p.index_of(p.q_rope, work, row), 0,
                                                          rope.copy_target(first));
    finish_copies();
    __syncwarp();
    const int rest = warp * kWarp + lane % 16 / 8 * 16 + lane / 16 * 8 + lane % 8;
    shared<uint4>(memory.base + kQueryRestAt + rest * kVectorBytes) = shared<uint4>(own_vector(tile, kHeldDim / 8));
#pragma unroll
    for (int i = 0; i < kHeldDim / 16; ++i) q[i] = load_matrices(own_vector(tile, 2 * i));
    publish_shared();  // After those loads, so that it also does `reclaim_shared`.
    sync_named(wgmma::kThreads);
    tiles.commit();
  }

  WOOTZ_DEVICE void start_scores(Scores& scores, Tile keys) const {
    const wgmma::Operand rope(memory.base + kQueryRopeAt), k(keys.address);
    wgmma::begin();
    wgmma::multiply<T, /*kAdd=*/false>(scores, q[0], k);
#pragma unroll
    for (int i = 1; i < kHeldDim / 16; ++i) wgmma::multiply<T>(scores, q[i], k + Tile::depth(i));
    wgmma::multiply<T>(scores, wgmma::Operand::narrow(memory.base + kQueryRestAt), k + Tile::depth(kHeldDim / 16));
#pragma unroll
    for (int i = 0; i < kRopeDim / 16; ++i) {
      wgmma::multiply<T>(scores, rope + Tile::depth(i), k + (kRopeAt + Tile::depth(i)));
    }
    wgmma::commit();
  }

  WOOTZ_DEVICE void store_probs(const Scores& scores, Tile keys) const {
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      const uint4 w = probs_operand<T>(scores + 8 * i);
      store_matrices(own_vector(keys, kLatentDim / 8 + 2 * i), {w.x, w.y, w.z, w.w});
    }
  }

  const Sm90Params<T>& p;
  const PipelineMemory memory;
  const int warp;
  Tiles tiles;
  Factors factors;
  uint4 q[kHeldDim / 16];
};

/// The producer, in turns between a warp's GEMMs.
template <class T, class Cached>
class InterleavedProducer {
 public:
  WOOTZ_DEVICE InterleavedProducer(const Sm90Params<T>& params, PipelineMemory memory, int warp)
      : p(params), producer(p, warp), work_tiles(memory), tiles(memory) {}

  /// Fills the stages that this warp is done with, as far as work tiles are known.
  WOOTZ_DEVICE void top_up(bool consumed) {
    held -= consumed;
#pragma unroll 1
    while (held < Tiles::kStages) {
      const WorkTile& work = shared<WorkTile>(work_tiles.stage());
      if (next > 0) {
        producer.template put_cached<kDim>(tiles, p.k, p.tma.k, 0, entry);
        entry = producer.look_up(work, next);
      } else {
        if (!work_tiles.has_stage() || uniform(work.rows) == 0) break;
        count = tiles_of(work), entry = producer.look_up(work, 0);
        if (count > 0) tiles.advance();  // That stage is for the queries.
      }
      held += count > 0;
      if (++next >= count) next = 0, work_tiles.advance();
    }
    producer.flush();
  }

 private:
  const Sm90Params<T>& p;
  KvProducer<T, Cached, kKeys> producer;
  WorkPipeline work_tiles;
  Tiles tiles;
  int held = 0;             ///< The stages filled and not yet read.
  int next = 0, count = 0;  ///< Of the work tile's tiles.
  PageTable::Entry entry;   ///< In the next.
};

template <class T, int kHalf>
class ValueWarpgroup {
 public:
  WOOTZ_DEVICE ValueWarpgroup(const Sm90Params<T>& params, PipelineMemory memory, int warp)
      : p(params), warp(warp), tiles(memory), factors(memory) {}

  /// `between(consumed)` is called before a work tile's first tile and after each.
  template <class Between>
  WOOTZ_DEVICE void run(const WorkTile& work, Between between) {
    Accumulators acc = {};
    const int count = tiles_of(work);
#pragma unroll 1
    for (int tile = 0;; ++tile) {
      between(tile > 0);
      if (tile == count) break;
      const Tile values{tiles.take()};
      const RowFactors shrink = own_factors(factors.take());
      if (tile > 0) shrink.apply(acc), add_values(acc, values);
      tiles.release(), factors.release();
    }
    const RowFactors results = own_factors(factors.take());
    factors.release();
    store_rows(p, work, warp * kWarpRows, kHalf * kHalfDim, acc, results);
  }

 private:
  using Accumulators = float[kHalfDim / 2];

  WOOTZ_DEVICE static void add_values(Accumulators& acc, Tile tile) {
    const wgmma::Operand probs(tile.address + kRopeAt),
        v(tile.address + kHalf * Tile::bytes(2 * kHalfDim), Tile::kPanelBytes);
    wgmma::hold(acc);
    wgmma::begin();
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      wgmma::multiply<T, true, /*kByColumns=*/true>(acc, probs + Tile::depth(i), v + 16 * i * kLineBytes);
    }
    wgmma::commit();
    wgmma::wait<0>();
    wgmma::hold(acc);
  }

  const Sm90Params<T>& p;
  const int warp;
  Tiles tiles;
  Factors factors;
};

template <class T, class Cached>
__global__ void __launch_bounds__(kThreads, 1) mla_kernel(const __grid_constant__ Sm90Params<T> p) {
  const int group = warp_index() / wgmma::kWarps, warp = warp_index() % wgmma::kWarps;
  const PipelineMemory memory = begin_block(p, [](PipelineMemory memory) {
    Tiles(memory).init(kProducerWarps, kHalves * wgmma::kWarps),
        Factors(memory).init(wgmma::kWarps, kHalves * wgmma::kWarps);
  });
  WorkPipeline work_tiles(memory);
  if (group == 0) {
    // Work tiles are announced one ahead, so that their first tiles can be loaded early.
    wgmma::shrink_to<160>();
    PassScheduler</*kClaims=*/true> scheduler(OwnLaunch{}, p);
    WorkPipeline announced(memory);
    ValueWarpgroup<T, 0> warpgroup(p, memory, warp);
    if (WorkTile first; warp == 0) {
      const bool found = scheduler.begin(first);
      announce(scheduler, announced, first, found);
    }
#pragma unroll 1
    while (true) {
      if (warp == 0) announce(scheduler, announced);
      const WorkTile& work = shared<WorkTile>(work_tiles.take());
      if (uniform(work.rows) == 0) break;
      warpgroup.run(work, [](bool) {});
      work_tiles.release();
    }
  } else if (group == 1) {
    wgmma::shrink_to<160>();
    InterleavedProducer<T, Cached> producer(p, memory, warp);
    ValueWarpgroup<T, 1> warpgroup(p, memory, warp);
    for_each_work_tile(work_tiles, [&](const WorkTile& work) {
      warpgroup.run(work, [&](bool consumed) { producer.top_up(consumed); });
    });
  } else {
    wgmma::grow_to<184>();
    SoftmaxWarpgroup<T> warpgroup(p, memory, warp);
    for_each_work_tile(work_tiles, [&](const WorkTile& work) { warpgroup.exponentiate(work); });
  }
}

template <class T>
void launch_mla(Context& context, const Attention& a, const Pass& pass) {
  const int sms = static_cast<int>(context.info().sms);
  // Two tiles of a CTA group that run side by side read memory once, though its keys may be dropped first.
  const bool pairs =
      pass.balanced && ceil_div(pass.rows, kRows) % 2 == 0 && context.info().features & feature::clusters;
  const KernelConfig config{.rows = kRows,
                            .keys = kKeys,
                            .blocks = sms,
                            .overhead = 2,
                            .split_cost = 8,
                            .least = 2,
                            .cluster = pairs ? 2 : 1};
  const Sm90Params<T> p(a, schedule_of(a, pass, config));
  const Grid grid{.blocks = pass.balanced ? p.schedule.blocks : std::min<int64_t>(p.schedule.blocks, sms),
                  .threads = kThreads,
                  .shared_memory = kSharedMemory,
                  .cluster = config.cluster};
  with_cached_type<T>(a.k_cache, [&]<class Cached>() { launch_pass<mla_kernel<T, Cached>>(context, a, grid, p); });
}

}  // namespace

void sm90a_mla(Context& context, const Attention& a, const Pass& pass) {
  if (kSharedMemory > context.info().shared_memory || !has_many_rows(a, pass)) return cuda_mla(context, a, pass);
  with_16bit_type(a.q.dtype, [&]<class T>() { launch_mla<T>(context, a, pass); });
}

}  // namespace wootz
