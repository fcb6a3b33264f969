// Prefill on Hopper's `wgmma`, which is bound by the tensor cores. Decoding requests go to the portable kernel.
//
// A block stays on its SM and takes pieces from a queue. Two warpgroups have 64 rows each, and take turns to start
// their products: a step's scores, and the step before's values. The softmax then runs under its own warpgroup's second
// product and under both of the other's.
//
// In runs it takes the portable kernel's steps, and gives its bits.

#include "ops/attention/feed.cuh"
#include "ops/attention/fold.cuh"
#include "ops/attention/kernels.h"

namespace wootz {
namespace {

constexpr int kGroups = 2, kRows = kGroups * wgmma::kRows, kConsumerWarps = kGroups * wgmma::kWarps;

template <class T, int kDim, int kValueDim, Order kOrder>
class Prefill {
  static constexpr bool kInRuns = kOrder == Order::in_runs;

 public:
  static constexpr int kKeys = kInRuns ? kRunStepKeys : (kValueDim > 128 ? 64 : 128);

  using QueryPipe = Pieces::Next<(kDim > 128 ? 1 : 2), RowTile<kRows>::bytes(2 * kDim)>;
  using KeyPipe = QueryPipe::template Next<(kInRuns ? 4 : 2), RowTile<kKeys>::bytes(2 * kDim)>;
  using ValuePipe = KeyPipe::template Next<(kInRuns ? 4 : (kDim == 192 ? 2 : 3)), RowTile<kKeys>::bytes(2 * kValueDim)>;

  WOOTZ_DEVICE Prefill(const FedParams<T>& params, PipeMemory memory)
      : p(params), memory(memory), queries(memory), keys(memory), values(memory) {}

  WOOTZ_DEVICE void init() const {
    queries.init(kFeedWarps, kConsumerWarps), keys.init(kFeedWarps, kConsumerWarps),
        values.init(kFeedWarps, kConsumerWarps);
  }

  template <class Cached>
  WOOTZ_DEVICE void feed(int warp) {
    Feed<T, Cached, kKeys> feed(p, warp);
    Queue</*kClaims=*/true> queue(p);
    Pieces announced(memory);
    if (warp == 0) announce(queue, announced);
    for_each_piece(Pieces(memory), [&](const Piece& piece) {
      const int steps = uniform(piece.steps<kKeys>()), kv_head = uniform(piece.kv_head);
      PageTable::Entry before, entry = feed.look_up(piece, 0);
      if (steps > 0) feed.template put_queries<kRows, kDim>(queries, piece);
#pragma unroll 1
      for (int step = 0; step <= steps; ++step) {
        const PageTable::Entry after = feed.look_up(piece, step + 1);
        if (step < steps) feed.template put_cached<kDim>(keys, p.k, p.maps.k, kv_head, entry);
        step > 0 ? feed.template put_cached<kValueDim>(values, p.v, p.maps.v, kv_head, before) : feed.flush();
        // While the stages are full, and before the next piece is due.
        if (warp == 0 && step == max(steps - 2, 0)) announce(queue, announced);
        before = entry, entry = after;
      }
      feed.flush();
    });
  }

  WOOTZ_DEVICE void consume(int warp) {
    group = warp / wgmma::kWarps;
    if (group == 1) pass_turn();
    for_each_piece(Pieces(memory), [&](const Piece& piece) {
      Softmax<T> softmax(p, piece, warp * kWarpRows);
      Fold<T, kValueDim / 2> fold(p, piece);
      Sums sums = {};
      if (const int steps = uniform(piece.steps<kKeys>()))
        attend(sums, softmax, fold, uniform(piece.first_key<kKeys>()), steps);
      if constexpr (kInRuns) return fold.store(warp * kWarpRows);
      store_rows(p, piece, warp * kWarpRows, 0, sums, softmax.finish());
    });
    if (group == 0) await_turn();
  }

 private:
  using Scores = float[kKeys / 2];
  using Weights = uint4[kKeys / 16];
  using Sums = float[kValueDim / 2];

  WOOTZ_DEVICE void await_turn() const { sync_some(1 + group, kGroups * wgmma::kThreads); }
  WOOTZ_DEVICE void pass_turn() const { arrive_for_some(2 - group, kGroups * wgmma::kThreads); }

  WOOTZ_DEVICE void attend(Sums& sums, Softmax<T>& softmax, Fold<T, kValueDim / 2>& fold, int key, int steps) {
    const wgmma::Operand q(queries.take() + group * wgmma::kRows * kLineBytes);
    Scores scores;
    Weights weights;
    auto start_scores_in_turn = [&] {
      const SharedAddress k = keys.take();
      await_turn();
      start_scores(scores, q, k);
    };
    auto admit = [&](auto shrink) {
      wgmma::hold(scores);
      keys.hand_back();
      if (steps == 1) queries.hand_back();
      softmax.admit(scores, key, shrink);
    };
    auto weigh = [&] {
      softmax.weigh(scores);
#pragma unroll
      for (int i = 0; i < kKeys / 16; ++i) weights[i] = weights_operand<T>(scores + 8 * i);
    };

    start_scores_in_turn();
    pass_turn();
    wgmma::wait<0>();
    admit([](RowFactors) {});
    weigh();

#pragma unroll 1
    while (--steps > 0) {
      key += kKeys;
      start_scores_in_turn();
      start_sums(sums, weights);
      pass_turn();
      const bool closed = kInRuns && fold.closes(softmax, key);
      wgmma::wait<1>();
      admit([&](RowFactors shrink) { await_sums(sums), shrink.apply(sums); });
      await_sums(sums);
      values.hand_back();
      weigh();
      if (closed) fold.take(sums);
    }
    start_sums(sums, weights);
    const bool closed = kInRuns && fold.closes(softmax, key + kKeys);
    await_sums(sums);
    values.hand_back();
    if (closed) fold.take(sums);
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

  WOOTZ_DEVICE void start_sums(Sums& sums, const Weights& weights) const {
    const wgmma::Operand v(values.take(), RowTile<kKeys>::kPanelBytes);
    wgmma::hold(sums);
    wgmma::begin();
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      wgmma::multiply<T, true, /*kByColumns=*/true>(sums, weights[i], v + 16 * i * kLineBytes);
    }
    wgmma::commit();
  }

  WOOTZ_DEVICE static void await_sums(Sums& sums) { wgmma::wait<0>(), wgmma::hold(sums); }

  const FedParams<T>& p;
  const PipeMemory memory;
  QueryPipe queries;
  KeyPipe keys;
  ValuePipe values;
  int group;
};

constexpr int kThreads = (kFeedWarps + kConsumerWarps) * kWarp;

template <class T, class Block>
__global__ void __launch_bounds__(kThreads, 1) prefill_kernel(const __grid_constant__ FedParams<T> p) {
  const int warp = warp_index();
  Block block(p, begin_piped(p, [&](PipeMemory memory) { Block(p, memory).init(); }));
  if (warp < kFeedWarps) {
    wgmma::shrink_to<88>();
    p.fp8 ? block.template feed<E4M3>(warp) : block.template feed<T>(warp);
  } else {
    wgmma::grow_to<208>();
    block.consume(warp - kFeedWarps);
  }
}

/// False if the card has too little shared memory, or a thread too few registers for two sets of sums.
template <class T, int kDim, int kValueDim, Order kOrder>
bool launch_prefill(Context& context, const Attention& a, const Pass& pass) {
  if constexpr (kOrder == Order::in_runs && kValueDim > 128) {
    return false;
  } else {
    using Block = Prefill<T, kDim, kValueDim, kOrder>;
    constexpr int bytes = Block::ValuePipe::kEnd;
    if (bytes > context.info().shared_memory) return false;
    const int sms = static_cast<int>(context.info().sms);
    const Team team{.rows = kRows, .keys = Block::kKeys, .blocks = sms, .least = 2, .order = kOrder};
    const FedParams<T> p(a, schedule_of(a, pass, team));
    const Grid grid{.blocks = std::min<int64_t>(p.schedule.blocks, sms), .threads = kThreads, .shared_memory = bytes};
    launch_pass<prefill_kernel<T, Block>>(context, a, grid, p);
    return true;
  }
}

template <Order kOrder, auto kPortable>
void run_passes(Context& context, const Attention& a) {
  for (const Pass& pass : passes_of(a)) {
    with_16bit_type(a.q.dtype, [&]<class T>() {
      with_padded_dims(a, [&]<int kDim, int kValueDim>() {
        if (pass.balanced || !launch_prefill<T, kDim, kValueDim, kOrder>(context, a, pass)) kPortable(context, a, pass);
      });
    });
  }
}

}  // namespace

void sm90a_attention(Context& context, const Attention& a) { run_passes<Order::free, cuda_attention_pass>(context, a); }

void sm90a_invariant_attention(Context& context, const Attention& a) {
  run_passes<Order::in_runs, cuda_invariant_attention_pass>(context, a);
}

}  // namespace wootz
