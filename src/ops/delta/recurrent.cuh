// The recurrence itself, for decoding and drafts. It is bound by reading and writing the states, or for few requests by
// latency. A block holds a head's state in registers, and does all else while that is on its way: the convolution and
// the gates before, and the gated norm after. Eight lanes share a row, so that no step needs a barrier.
//
// The heads of a group read the same history of q and k, which must outlast them. So either a block takes them in turn,
// or they are a cluster.
#pragma once

#include "device/cluster.cuh"
#include "device/copy.cuh"
#include "epilogue/row_writer.cuh"
#include "ops/delta/recurrence.cuh"

namespace wootz::delta {

template <class T, class State>
struct RecurrentParams {
  Batch batch;
  Inputs<T> in;
  Gates<T> gates;
  View<State, 4> states;
  View<const T, 3> z;
  const T* norm_weight;
  Recipe recipe;
  Divisor key_heads, cluster;
  float scale, eps;
  bool only_short;
};

/// States and inputs move by fours if they are kAligned.
template <class Cta, class T, class State, bool kAligned>
class RecurrentBlock {
  static constexpr int kTokens = 8;  ///< That are prepared at once.

  static constexpr int kKinds = 3;

  struct Shared {
    float mixed[kTokens][kKinds][kMaxDim];
    float o[kTokens][kMaxDim];
    float2 gates[kTokens];  ///< The decay and beta.
  };

 public:
  static constexpr int kThreads = 2 * kMaxDim, kSharedMemory = sizeof(Shared);

  WOOTZ_DEVICE RecurrentBlock(Cta cta, const RecurrentParams<T, State>& params)
      : cta(cta),
        p(params),
        heads(p.in.heads),
        memory(shared<Shared>(cta.shared_memory())),
        key_head(cta.index() / p.cluster % p.key_heads) {}

  WOOTZ_DEVICE void run() {
    const int request = cta.index() / p.cluster / p.key_heads;
    member = cta.index() % p.cluster;
    prefetch(p.batch.likely_slot(request));
    cta.wait();
    r = p.batch.request(request);
    if (p.only_short && r.is_chunked()) return;
#pragma unroll 1
    for (; member < heads.group; member += p.cluster.value()) run_head();
  }

 private:
  static constexpr int kLanes = Columns::kLanes, kFours = Columns::kFours, kRows = kMaxDim * kLanes / kThreads;
  using Four = Vector<State, 4, kAligned ? 4 * int{sizeof(State)} : 0>;
  using FourInputs = typename Four::template Of<T>;
  using Eight = Vector<T, 8, kVectorBytes>;

  WOOTZ_DEVICE int value_head() const { return key_head * heads.group + member; }
  WOOTZ_DEVICE static int own_row(int i) { return threadIdx.x / kLanes + i * (kThreads / kLanes); }

  WOOTZ_DEVICE void run_head() {
#pragma unroll 1
    for (int first = 0; first < r.tokens.size(); first += kTokens) {
      const int count = min(r.tokens.size() - first, kTokens);
      const Ending ending(*this, first, count);
      if (!r.is_padding()) prepare(first, count);
      if (first == 0) load_state();
      cta.sync();
      if constexpr (kHasClusters) {
        if (first == 0 && is_clustered()) cluster::arrive();
      }
#pragma unroll 1
      for (int i = 0; i < count && !r.is_padding(); ++i) {
        step(i);
        p.batch.for_slots_after(r, first + i + 1, [&](int slot) { store_state(slot); });
      }
      cta.sync();
      ending.write();
    }
    if constexpr (kHasClusters) {
      if (is_clustered()) cluster::wait();
    }
    const bool saves = warp / kKinds == 1 && (warp % kKinds == Column::v || member == heads.group - 1);
    if (saves && !r.is_padding()) {  // Not the first warps, which have the last results.
      history().save([&](const T* from) { return load_inputs(from); },
                     [&](T* to, const FourInputs& row) { row.store(to, 4 * lane_index(), own_width()); });
    }
  }

  WOOTZ_DEVICE bool is_clustered() const { return p.cluster.value() > 1 && !r.is_padding(); }

  /// Asks L2 for what the first head needs, besides the tokens. Two threads have a row of its state.
  WOOTZ_DEVICE void prefetch(int slot) const {
    if (slot < 0) return;
    constexpr int kLine = 128 / sizeof(State);
    const int row = threadIdx.x / 2, column = 4 * lane_index();
    for (int i = 0; i < kMaxDim / kLine; i += 2) {
      const int first = (i + threadIdx.x % 2) * kLine;
      if (row < heads.value_dim && first < heads.key_dim) prefetch_line(p.states.row(slot, value_head(), row) + first);
    }
    if (p.in.weight && warp < kKinds && column < own_width()) {
      const int channel = p.in.channel_of(own_columns()) + column;
      prefetch_line(p.in.weight.row(channel));
#pragma unroll 1
      for (int i = 0; i < p.in.taps - 1; ++i) prefetch_line(p.in.histories.row(slot, i) + channel);
    } else if (warp == kKinds) {
      p.gates.for_rates(value_head(), [](const float* rate) { prefetch_line(rate); });
      if (p.z && column < heads.value_dim) prefetch_line(p.norm_weight + column);
    }
  }

  /// Calls `visit(i, j, row, width)` for this thread's share of a state.
  template <class Visit>
  WOOTZ_DEVICE void for_fours(int slot, bool wanted, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      State* row = p.states.row(slot, value_head(), own_row(i));
#pragma unroll
      for (int j = 0; j < kFours; ++j) visit(i, j, row, wanted && own_row(i) < heads.value_dim ? heads.key_dim : 0);
    }
  }

  WOOTZ_DEVICE void load_state() {
    Four loaded[kRows][kFours];
    for_fours(r.source, !r.is_padding() && !r.fresh, [&](int i, int j, const State* row, int width) {
      loaded[i][j] = Four::load(row, Columns::first(j), width);
    });
    for (int i = 0; i < kRows * 4 * kFours; ++i)
      state[i / 16].values[i % 16] = float(loaded[i / 16][i % 16 / 4][i % 4]);
  }

  WOOTZ_DEVICE void store_state(int slot) const {
    for_fours(slot, true, [&](int i, int j, State* row, int width) {
      const float* own = state[i].values + 4 * j;
      const Four four{State(own[0]), State(own[1]), State(own[2]), State(own[3])};
      if constexpr (kAligned) {  // The compiler would take some plain stores apart.
        using Word = std::conditional_t<sizeof(State) == 4, float4, uint2>;
        store_if(Columns::first(j) < width, reinterpret_cast<Word*>(row + Columns::first(j)), bit_cast<Word>(four));
      } else {
        four.store(row, Columns::first(j), width);
      }
    });
  }

  // Six warps prepare tokens. Each has q, k or v of every other one, and a lane four columns of that.

  WOOTZ_DEVICE int own_width() const { return warp % kKinds == Column::v ? heads.value_dim : heads.key_dim; }

  WOOTZ_DEVICE Column own_columns() const {
    return {warp % kKinds, key_head, warp % kKinds == Column::v ? member * heads.value_dim : 0};
  }

  WOOTZ_DEVICE History<T> history() const { return {p.in, r, own_columns()}; }

  WOOTZ_DEVICE FourInputs load_inputs(const T* from) const {
    return FourInputs::load(from, 4 * lane_index(), from ? own_width() : 0);
  }

  WOOTZ_DEVICE void prepare(int first, int count) const {
    if (warp >= 2 * kKinds) {
      if (warp > 2 * kKinds || lane_index() >= count) return;
      const auto raw = p.gates.load(r.tokens.begin + first + lane_index(), key_head, member);
      memory.gates[lane_index()] = {expf(p.gates.log_decay(raw, p.gates.rates(value_head()))), p.gates.beta(raw)};
      return;
    }
    if (warp / kKinds >= count) return;
    const History<T> inputs = history();
    const int column = 4 * lane_index(), width = p.in.weight ? own_width() : 0;
    Vector<T, 4 * kMaxTaps, kVectorBytes> taps;
    if constexpr (kAligned) {
      taps = taps.load(p.in.weight.row(inputs.channel), kMaxTaps * column, kMaxTaps * width);
    } else {
      for (int i = 0; i < 4 * kMaxTaps; ++i)
        taps[i] = column + i / kMaxTaps < width ? p.in.tap(inputs.channel + column + i / kMaxTaps, i % kMaxTaps) : T{};
    }
#pragma unroll 1
    for (int token = warp / kKinds; token < count; token += 2) {
      FourInputs window[kMaxTaps];
      for (int i = 0; i < kMaxTaps; ++i) window[i] = load_inputs(inputs[first + token + i + 1 - kMaxTaps]);
      const FourInputs& own = window[kMaxTaps - 1];
      *reinterpret_cast<float4*>(memory.mixed[token][warp % kKinds] + column) =
          p.in.weight ? convolved(taps, window, warp % kKinds != Column::v)
                      : float4{float(own[0]), float(own[1]), float(own[2]), float(own[3])};
    }
  }

  WOOTZ_DEVICE void step(int token) {
    const auto& mixed = memory.mixed[token];
    const float2 gates = memory.gates[token];
    const auto k = Columns::of(mixed[Column::k]);
#pragma unroll
    for (int i = 0; i < kRows; ++i) state[i].template update<State>(k, mixed[Column::v][own_row(i)], gates);
    const auto q = Columns::of(mixed[Column::q]);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float o = state[i].dot(q) * p.scale;
      if (threadIdx.x % kLanes == 0) memory.o[token][own_row(i)] = rounded<T>(o);
    }
  }

  /// The way out for some tokens' results. Half a warp has a token, and asks for its z early.
  class Ending {
    static constexpr int kTokenLanes = kMaxDim / Eight::kCount;

   public:
    WOOTZ_DEVICE Ending(const RecurrentBlock& block, int first, int count)
        : b(block),
          p(block.p),
          token(b.r.tokens.begin + first + threadIdx.x / kTokenLanes),
          width(threadIdx.x / kTokenLanes < count ? b.heads.value_dim : 0),
          z(Eight::load(p.z.row(token, b.key_head) + b.member * b.heads.value_dim, column(), p.z ? width : 0)),
          weights(Eight::load(p.norm_weight, column(), p.z ? width : 0)) {}

    WOOTZ_DEVICE void write() const {
      if (__all_sync(~0U, width == 0)) return;
      float o[Eight::kCount], squares = 0;
      for (int i = 0; i < Eight::kCount; ++i) {
        o[i] = column() + i < width && !b.r.is_padding() ? b.memory.o[threadIdx.x / kTokenLanes][column() + i] : 0;
        squares = fmaf(o[i], o[i], squares);
      }
      const int first = b.value_head() * b.heads.value_dim;
      if (!p.z) {
        T* to = reinterpret_cast<T*>(p.recipe.out.row(token)) + first;
        for (int i = 0; i < Eight::kCount && column() + i < width; ++i) to[column() + i] = T(o[i]);
        return;
      }
      const float scale = rsqrtf(warp_reduce<kTokenLanes>(squares, Sum{}) / b.heads.value_dim + p.eps);
      const auto results = bit_cast<Eight>(make_vector<T>(
          [&](int i) { return times_sigmoid(float(z[i]), float(z[i])) * (o[i] * (scale * float(weights[i]))); }));
      const int64_t at = column() < width ? first + column() : p.recipe.width;
      with_writes(p.recipe, [&]<Writes kWrites>() { RowWriter<Eight, kWrites>(p.recipe, token).write(results, at); });
    }

   private:
    WOOTZ_DEVICE static int column() { return threadIdx.x % kTokenLanes * Eight::kCount; }

    const RecurrentBlock& b;
    const RecurrentParams<T, State>& p;
    const int token, width;
    const Eight z, weights;
  };

  const Cta cta;
  const RecurrentParams<T, State>& p;
  const Heads& heads;
  Shared& memory;
  const int key_head, warp = warp_index();
  int member;
  Request r;
  Columns state[kRows];
};

}  // namespace wootz::delta
