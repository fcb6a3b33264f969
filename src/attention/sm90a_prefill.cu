// Prefill on Hopper's `wgmma`, which is bound by the tensor cores. Decoding requests go to the portable kernel.
//
// Blocks are persistent, and take work tiles from a queue. Two warpgroups have 64 rows each, and take turns to start
// their GEMMs: a step's scores, and the step before's values. The softmax then runs under its own warpgroup's second
// GEMM and under both of the other's.
//
// With fixed splits it takes the portable kernel's steps, and gives its bits.

#include "attention/kernels.h"
#include "attention/sm90_producer.cuh"
#include "attention/softmax.cuh"

namespace wootz {
namespace {

constexpr int kGroups = 2, kRows = kGroups * wgmma::kRows, kConsumerWarps = kGroups * wgmma::kWarps;

template <class T, int kDim, int kValueDim, Order kOrder>
class Prefill {
  static constexpr bool kFixed = kOrder == Order::fixed;

 public:
  static constexpr int kKeys = kFixed ? kFixedStepKeys : (kDim > 256 ? 32 : (kValueDim > 128 ? 64 : 128));

  using QueryPipeline = WorkPipeline::Next<(kDim > 128 ? 1 : 2), RowTile<kRows>::bytes(2 * kDim)>;
  using KeyPipeline = QueryPipeline::template Next<(kFixed ? 4 : 2), RowTile<kKeys>::bytes(2 * kDim)>;
  using ValuePipeline =
      KeyPipeline::template Next<(kFixed ? 4 : (kDim == kValueDim ? 3 : 2)), RowTile<kKeys>::bytes(2 * kValueDim)>;

  WOOTZ_DEVICE Prefill(const Sm90Params<T>& params, PipelineMemory memory)
      : p(params), memory(memory), queries(memory), keys(memory), values(memory) {}

  WOOTZ_DEVICE void init() const {
    queries.init(kProducerWarps, kConsumerWarps), keys.init(kProducerWarps, kConsumerWarps),
        values.init(kProducerWarps, kConsumerWarps);
  }

  template <class Cached>
  WOOTZ_DEVICE void producer(int warp) {
    KvProducer<T, Cached, kKeys> producer(p, warp);
    QueueScheduler</*kClaims=*/true> queue(OwnLaunch{}, p);
    WorkPipeline announced(memory);
    if (warp == 0) announce(queue, announced);
    for_each_work_tile(WorkPipeline(memory), [&](const WorkTile& work) {
      const int steps = uniform(work.steps<kKeys>()), kv_head = uniform(work.kv_head);
      PageTable::Entry before, entry = producer.look_up(work, 0);
      if (steps > 0) producer.template put_queries<kRows, kDim>(queries, work);
#pragma unroll 1
      for (int step = 0; step <= steps; ++step) {
        const PageTable::Entry after = producer.look_up(work, step + 1);
        if (step < steps) producer.template put_cached<kDim>(keys, p.k, p.tma.k, kv_head, entry);
        step > 0 ? producer.template put_cached<kValueDim>(values, p.v, p.tma.v, kv_head, before) : producer.flush();
        // While the stages are full, and before the next work tile is due.
        if (warp == 0 && step == max(steps - 2, 0)) announce(queue, announced);
        before = entry, entry = after;
      }
      producer.flush();
    });
  }

  WOOTZ_DEVICE void consume(int warp) {
    group = warp / wgmma::kWarps;
    if (group == 1) pass_turn();
    for_each_work_tile(WorkPipeline(memory), [&](const WorkTile& work) {
      Softmax<T> softmax(p, work, warp * kWarpRows);
      FixedAccumulator<T, kValueDim / 2> fixed(p, work);
      Accumulators acc = {};
      if (const int steps = uniform(work.steps<kKeys>()))
        attend(acc, softmax, fixed, uniform(work.first_key<kKeys>()), steps);
      if constexpr (kFixed) return fixed.store(warp * kWarpRows);
      store_rows(p, work, warp * kWarpRows, 0, acc, softmax.finish());
    });
    if (group == 0) await_turn();
  }

 private:
  using Scores = float[kKeys / 2];
  using Probs = uint4[kKeys / 16];
  using Accumulators = float[kValueDim / 2];

  WOOTZ_DEVICE void await_turn() const { sync_named(1 + group, kGroups * wgmma::kThreads); }
  WOOTZ_DEVICE void pass_turn() const { arrive_named(2 - group, kGroups * wgmma::kThreads); }

  WOOTZ_DEVICE void attend(Accumulators& acc, Softmax<T>& softmax, FixedAccumulator<T, kValueDim / 2>& fixed, int key,
                           int steps) {
    const wgmma::Operand q(queries.take() + group * wgmma::kRows * kLineBytes);
    Scores scores;
    Probs probs;
    auto start_scores_in_turn = [&] {
      const SharedAddress k = keys.take();
      await_turn();
      start_scores(scores, q, k);
    };
    auto admit = [&](auto shrink) {
      wgmma::hold(scores);
      keys.release();
      if (steps == 1) queries.release();
      softmax.admit(scores, key, shrink);
    };
    auto exponentiate = [&] {
      softmax.exponentiate(scores);
#pragma unroll
      for (int i = 0; i < kKeys / 16; ++i) probs[i] = probs_operand<T>(scores + 8 * i);
    };

    start_scores_in_turn();
    pass_turn();
    wgmma::wait<0>();
    admit([](RowFactors) {});
    exponentiate();

#pragma unroll 1
    while (--steps > 0) {
      key += kKeys;
      start_scores_in_turn();
      start_values(acc, probs);
      pass_turn();
      const bool closed = kFixed && fixed.closes(softmax, key);
      wgmma::wait<1>();
      admit([&](RowFactors shrink) { await_values(acc), shrink.apply(acc); });
      await_values(acc);
      values.release();
      exponentiate();
      if (closed) fixed.take(acc);
    }
    start_values(acc, probs);
    const bool closed = kFixed && fixed.closes(softmax, key + kKeys);
    await_values(acc);
    values.release();
    if (closed) fixed.take(acc);
  }

  WOOTZ_DEVICE static void start_scores(Scores& scores, wgmma::Operand q, SharedAddress tile) {
    const wgmma::Operand k(tile);
    wgmma::begin();
    wgmma::multiply<T, /*kAdd=*/false>(scores, q, k);
#pragma unroll
    for (int i = 1; i < kDim / 16; ++i) {
      wgmma::multiply<T>(scores, q + RowTile<kRows>::depth(i), k + RowTile<kKeys>::depth(i));
    }
    wgmma::commit();
  }

  WOOTZ_DEVICE void start_values(Accumulators& acc, const Probs& probs) const {
    const wgmma::Operand v(values.take(), RowTile<kKeys>::kPanelBytes);
    wgmma::hold(acc);
    wgmma::begin();
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      wgmma::multiply<T, true, /*kByColumns=*/true>(acc, probs[i], v + 16 * i * kLineBytes);
    }
    wgmma::commit();
  }

  WOOTZ_DEVICE static void await_values(Accumulators& acc) { wgmma::wait<0>(), wgmma::hold(acc); }

  const Sm90Params<T>& p;
  const PipelineMemory memory;
  QueryPipeline queries;
  KeyPipeline keys;
  ValuePipeline values;
  int group;
};

constexpr int kThreads = (kProducerWarps + kConsumerWarps) * kWarp;

template <class T, class Block>
__global__ void __launch_bounds__(kThreads, 1) prefill_kernel(const __grid_constant__ Sm90Params<T> p) {
  const int warp = warp_index();
  Block block(p, begin_block(p, [&](PipelineMemory memory) { Block(p, memory).init(); }));
  if (warp < kProducerWarps) {
    wgmma::shrink_to<88>();
    p.fp8 ? block.template producer<E4M3>(warp) : block.template producer<T>(warp);
  } else {
    wgmma::grow_to<208>();
    block.consume(warp - kProducerWarps);
  }
}

/// The widest accumulators that a thread has room for.
constexpr int kMostValues = 256;

/// False if the card has too little shared memory, or a thread too few registers for two sets of accumulators.
template <class T, int kDim, int kValueDim, Order kOrder>
bool launch_prefill(Context& context, const Attention& a, const Pass& pass) {
  if constexpr (kOrder == Order::fixed && kValueDim > 128) {
    return false;
  } else if constexpr (kValueDim > kMostValues) {
    // Each launch works out the scores anew.
    for (int64_t first = 0; first < a.value_dim(); first += kMostValues) {
      Attention part = a;
      part.out = columns_from(a.out, first, kMostValues), part.v_cache = columns_from(a.v_cache, first, kMostValues);
      if (!launch_prefill<T, kDim, kMostValues, kOrder>(context, part, pass)) return false;
    }
    return true;
  } else {
    using Block = Prefill<T, kDim, kValueDim, kOrder>;
    constexpr int bytes = Block::ValuePipeline::kEnd;
    if (bytes > context.info().shared_memory) return false;
    const int sms = static_cast<int>(context.info().sms);
    const KernelConfig config{.rows = kRows, .keys = Block::kKeys, .blocks = sms, .least = 2, .order = kOrder};
    const Sm90Params<T> p(a, schedule_of(a, pass, config));
    const Grid grid{.blocks = std::min<int64_t>(p.schedule.blocks, sms), .threads = kThreads, .shared_memory = bytes};
    launch_pass<prefill_kernel<T, Block>>(context, a, grid, p);
    return true;
  }
}

template <Order kOrder, auto kPortable>
void run_pass(Context& context, const Attention& a, const Pass& pass) {
  with_16bit_type(a.q.dtype, [&]<class T>() {
    with_padded_dims(a, [&]<int kDim, int kValueDim>() {
      if (pass.balanced || !launch_prefill<T, kDim, kValueDim, kOrder>(context, a, pass)) kPortable(context, a, pass);
    });
  });
}

}  // namespace

void sm90a_attention(Context& context, const Attention& a, const Pass& pass) {
  run_pass<Order::free, cuda_attention>(context, a, pass);
}

void sm90a_invariant_attention(Context& context, const Attention& a, const Pass& pass) {
  run_pass<Order::fixed, cuda_invariant_attention>(context, a, pass);
}

}  // namespace wootz
