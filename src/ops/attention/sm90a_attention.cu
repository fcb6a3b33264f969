// Prefill on Hopper's `wgmma`, which is bound by the tensor cores. Decoding requests go to the portable kernel.
//
// A block stays on its SM and takes pieces from a queue. Two warpgroups have 64 rows each, and take turns to start
// their products: a step's scores, and the step before's values. The softmax then runs under its own warpgroup's second
// product and under both of the other's.

#include "ops/attention/feed.cuh"
#include "ops/attention/kernels.h"
#include "ops/attention/softmax.cuh"

namespace wootz {
namespace {

constexpr int kGroups = 2, kRows = kGroups * wgmma::kRows, kConsumerWarps = kGroups * wgmma::kWarps;

template <class T>
struct Params : FedParams<T> {
  PipeLayout queries, keys, values;
};

template <class T, int kDim, int kValueDim>
class Prefill {
 public:
  static constexpr int kKeys = kValueDim > 128 ? 64 : 128;

  WOOTZ_DEVICE explicit Prefill(const Params<T>& params)
      : p(params),
        memory(uniform(dynamic_shared_memory())),
        queries(p.queries, memory),
        keys(p.keys, memory),
        values(p.values, memory) {}

  WOOTZ_DEVICE void feed(int warp) {
    Feed<T, kKeys> feed(p, warp);
    Walk</*kClaims=*/true> walk(p);
    Pipe announced(p.pieces, memory), pieces = announced;
    if (warp == 0) announce(walk, announced);
#pragma unroll 1
    for (;; pieces.hand_back()) {
      const Piece& piece = shared<Piece>(pieces.take());
      if (uniform(piece.rows) == 0) return;
      const int steps = uniform(piece.steps<kKeys>()), kv_head = uniform(piece.kv_head);
      
      Slot before, slot = feed.look_up(piece, 0);
      if (steps > 0) feed.template put_queries<kRows, kDim>(queries, piece);
#pragma unroll 1
      for (int step = 0; step <= steps; ++step) {
        const Slot after = feed.look_up(piece, step + 1);
        if (step < steps) feed.template put_cached<kDim>(keys, p.k, p.k_map, kv_head, slot);
        if (step > 0) feed.template put_cached<kValueDim>(values, p.v, p.v_map, kv_head, before);
        // While the stages are full, and before the next piece is due.
        if (warp == 0 && step == max(steps - 2, 0)) announce(walk, announced);
        before = slot, slot = after;
      }
      feed.flush();
    }
  }

  WOOTZ_DEVICE void consume(int warp) {
    group = warp / wgmma::kWarps;
    if (group == 1) pass_turn();
    for_each_piece({p.pieces, memory}, [&](const Piece& piece) {
      Softmax<T> softmax(p, piece, warp * kWarpRows);
      Sums sums = {};
      if (const int steps = uniform(piece.steps<kKeys>())) attend(sums, softmax, piece.first_key<kKeys>(), steps);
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

  WOOTZ_DEVICE void attend(Sums& sums, Softmax<T>& softmax, int key, int steps) {
    const wgmma::Operand q(queries.take() + group * wgmma::kRows * kLineBytes);
    SharedAddress k = keys.take();
    Scores scores;
    Weights weights;
    auto weigh = [&](bool last) {
      wgmma::hold(scores);
      keys.hand_back();
      if (last) queries.hand_back();
      const RowFactors shrink = softmax.weigh(scores, key);
      // This wait is a loop, which keeps ptxas from waiting for the sums before the softmax.
      wgmma::hold(scores);
      if (!last) k = keys.take();
      return shrink;
    };
    auto narrow = [&] {
#pragma unroll
      for (int i = 0; i < kKeys / 16; ++i) weights[i] = weights_operand<T>(scores + 8 * i);
    };

    await_turn();
    start_scores(scores, q, k);
    pass_turn();
    wgmma::wait<0>();
    weigh(steps == 1);
    narrow();

#pragma unroll 1
    while (--steps > 0) {
      key += kKeys;
      await_turn();
      start_scores(scores, q, k);
      start_sums(sums, weights);
      pass_turn();
      wgmma::wait<1>();
      const RowFactors shrink = weigh(steps == 1);
      finish_sums(sums);
      narrow();
      shrink.apply(sums);
    }
    start_sums(sums, weights);
    finish_sums(sums);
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

  WOOTZ_DEVICE void finish_sums(Sums& sums) {
    wgmma::wait<0>();
    wgmma::hold(sums);
    values.hand_back();
  }

  const Params<T>& p;
  const SharedAddress memory;
  Pipe queries, keys, values;
  int group;
};

constexpr int kThreads = (kFeedWarps + kConsumerWarps) * kWarp;

template <class T, int kDim, int kValueDim>
__global__ void __launch_bounds__(kThreads, 1) prefill_kernel(const __grid_constant__ Params<T> p) {
  const int warp = warp_index();
  begin_piped(p, p.queries, p.keys, p.values);
  if (warp < kFeedWarps) {
    wgmma::shrink_to<88>();
    Prefill<T, kDim, kValueDim>(p).feed(warp);
  } else {
    wgmma::grow_to<208>();
    Prefill<T, kDim, kValueDim>(p).consume(warp - kFeedWarps);
  }
}

template <class T, int kDim, int kValueDim>
void launch_prefill(Context& context, const Attention& a, const Pass& pass) {
  constexpr int kKeys = Prefill<T, kDim, kValueDim>::kKeys;
  const int sms = static_cast<int>(context.info().sms);
  const Team team{.rows = kRows, .keys = kKeys, .blocks = sms, .least = 2};
  auto pipe = [](int stages, int bytes) { return pipe_of(stages, bytes, kFeedWarps, kConsumerWarps); };
  Params<T> p{{a, schedule_of(a, pass, team), kFeedWarps + kConsumerWarps},
              pipe(kDim > 128 ? 1 : KNOB("QS", 2), RowTile<kRows>::bytes(kDim * sizeof(T))),
              pipe(KNOB("KS", 2), RowTile<kKeys>::bytes(kDim * sizeof(T))),
              pipe(KNOB("VS", kDim == 192 ? 2 : 3), RowTile<kKeys>::bytes(kValueDim * sizeof(T)))};
  const int bytes = place_pipes(0, p.queries, p.keys, p.values, p.pieces);
  if (bytes > context.info().shared_memory) return cuda_attention_pass(context, a, pass);
  const Grid grid{.blocks = std::min<int64_t>(p.schedule.blocks, sms), .threads = kThreads, .shared_memory = bytes};
  launch_pass<prefill_kernel<T, kDim, kValueDim>>(context, a, grid, p);
}

}  // namespace

void sm90a_attention(Context& context, const Attention& a) {
  for (const Pass& pass : passes_of(a)) {
    if (pass.balanced) return cuda_attention_pass(context, a, pass);
    with_16bit_type(a.q.dtype, [&]<class T>() {
      with_padded_dims(a, [&]<int kDim, int kValueDim>() { launch_prefill<T, kDim, kValueDim>(context, a, pass); });
    });
  }
}

}  // namespace wootz
