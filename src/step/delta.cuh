// The delta rule as a phase, with its convolution before it and its gated norm after it.
//
// The rows of a state do not depend on each other. So a piece of 32 is one stage, which arrives ahead of time as
// weights do, and one result. Each piece convolves its head's q, k and v for itself.
#pragma once

#include "ops/delta/recurrence.cuh"
#include "step/input.cuh"

namespace wootz::persistent {

struct Piece {
  int value_head, key_head, member, quarter;

  WOOTZ_DEVICE Piece(const DeltaPhase& d, int index)
      : value_head(index / kHeadPieces),
        key_head(value_head / d.group),
        member(value_head % d.group),
        quarter(index % kHeadPieces) {}

  WOOTZ_DEVICE int first_row() const { return quarter * kWarpTileRows; }

  WOOTZ_DEVICE char* state(const DeltaPhase& d, int slot) const {
    return d.states.row(slot, value_head) + first_row() * row_bytes(d);
  }

  WOOTZ_DEVICE static int row_bytes(const DeltaPhase& d) { return delta::kMaxDim * (d.wide_states ? 4 : 2); }

  WOOTZ_DEVICE delta::History<uint16_t> history(const DeltaPhase& d, const delta::Request& r, int kind) const {
    return {d.in, r, {kind, key_head, kind == delta::Column::v ? member * delta::kMaxDim : 0}};
  }
};

/// Of q, k and v. A head's pieces each look after one of their histories.
inline constexpr int kKinds = 3;

WOOTZ_DEVICE bool resumes(const delta::Request& r) { return !r.is_padding() && !r.fresh; }

WOOTZ_DEVICE void run(Producer& p, const DeltaPhase& d) {
  const delta::Request r = d.batch.request(0);
  const bool has_state = uniform(resumes(r));
#pragma unroll 1
  for (int index = p.block; index < d.pieces; index += p.blocks) {
    const Piece piece(d, index);
    if (piece.quarter < kKinds) {
      const auto history = piece.history(d, r, piece.quarter);
      prefetch_line(d.in.weight.row(history.channel + 4 * p.lane));
      if (const int row = p.lane / 8 + 1; has_state && row < delta::kMaxTaps)
        prefetch_line(history[-row] + p.lane % 8 * 16);
    } else {
      d.gates.for_rates(piece.value_head, [](const float* rate) { prefetch_line(rate); });
      prefetch_line(d.norm_weight + 4 * p.lane);
    }
    p.fill_by_tma([&](Producer::Stage stage) {
      if (has_state) stage.copy(stage.address, piece.state(d, r.source), kWarpTileRows * Piece::row_bytes(d));
    });
  }
}

/// By a warp: a lane's four columns of q, k or v, or the gates for a `kind` after those.
template <class T>
WOOTZ_DEVICE float4 prepare(const DeltaPhase& d, const delta::Request& r, const Piece& piece, int kind) {
  if (kind == kKinds) {
    const auto rates = d.gates.rates(piece.value_head);
    Letter<1> letters[2];
    for (int i = 0; i < 2; ++i) letters[i] = {true, d.gates.address(i, 0, piece.key_head, piece.member)};
    receive(letters);
    const delta::Gates<float>::Raw raw{letters[0].as<uint32_t>(), letters[1].as<uint32_t>()};
    return {expf(d.gates.log_decay(raw, rates)), d.gates.beta(raw)};
  }
  using Four = Vector<T, 4, 8>;
  using Taps = Vector<T, 4 * delta::kMaxTaps, kVectorBytes>;
  const auto history = piece.history(d, r, kind);
  const int column = 4 * lane_index();
  const auto taps = Taps::load(reinterpret_cast<const T*>(d.in.weight.row(history.channel + column)), 0, Taps::kCount);
  Four window[delta::kMaxTaps];
  for (int i = 0; i + 1 < delta::kMaxTaps; ++i) {
    const auto* row = reinterpret_cast<const T*>(history[i + 1 - delta::kMaxTaps]);
    window[i] = Four::load(row, column, row ? delta::kMaxDim : 0);
  }
  Letter<1> letters[2];
  for (int i = 0; i < 2; ++i) letters[i] = {true, history.own(0) + column + 2 * i};
  receive(letters);
  window[delta::kMaxTaps - 1] = bit_cast<Four>(uint2{letters[0].as<uint32_t>(), letters[1].as<uint32_t>()});
  return delta::convolved(taps, window, kind != delta::Column::v);
}

/// Eight lanes have a row.
template <class State, class T>
WOOTZ_DEVICE void recur(Consumer<T>& c, const DeltaPhase& d, const delta::Request& r, const Piece& piece,
                        const DeltaInputs& in) {
  using delta::Column, delta::Columns;
  using Four = std::array<State, 4>;
  using Word = std::conditional_t<sizeof(State) == 4, float4, uint2>;
  static_assert(kConsumerThreads == kWarpTileRows * Columns::kLanes);
  int row = threadIdx.x / Columns::kLanes;
  pin(row);  // Or its addresses would hold registers through all the phases.
  auto byte_of = [&](int j) -> int { return (row * delta::kMaxDim + Columns::first(j)) * sizeof(State); };

  const SharedAddress stage = c.await_stage();
  Columns state;
  for (int j = 0; j < Columns::kFours; ++j) {
    const auto four = bit_cast<Four>(resumes(r) ? Word(shared<Word>(stage + byte_of(j))) : Word{});
    for (int i = 0; i < 4; ++i) state.values[4 * j + i] = float(four[i]);
  }
  state.update<State>(Columns::of(in.mixed[Column::k]), in.mixed[Column::v][piece.first_row() + row],
                      {in.decay, in.beta});
  const float o = state.dot(Columns::of(in.mixed[Column::q])) * rsqrtf(delta::kMaxDim);
  constexpr int kWarpRows = kWarp / Columns::kLanes;
  const float of_row = __shfl_sync(~0U, o, c.lane % kWarpRows * Columns::kLanes);
  c.hand_over([&](SharedAddress to) {
    shared<float>(to + c.lane * sizeof(float)) = c.lane / kWarpRows == c.warp && !r.is_padding() ? of_row : 0;
  });
  c.release_stage();

  if (r.is_padding()) return;
  d.batch.for_slots_after(r, 1, [&](int slot) {
    for (int j = 0; j < Columns::kFours; ++j) {
      const float* own = state.values + 4 * j;
      store_if(true, reinterpret_cast<Word*>(piece.state(d, slot) + byte_of(j)),
               bit_cast<Word>(Four{State(own[0]), State(own[1]), State(own[2]), State(own[3])}));
    }
  });
}

/// As x, through the gated norm. Half a warp has a head.
template <class T>
WOOTZ_DEVICE void receive_heads(const Consumer<T>& c, const DeltaPhase& d) {
  using Values = std::array<T, 8>;
  constexpr int kBatch = 3;
  const int vectors = d.pieces * kWarpTileRows / 8;
  c.sync();  // All are done with the inputs.
#pragma unroll 1
  for (int first = 0; first < vectors; first += kBatch * kConsumerThreads) {
    Letter<4> values[kBatch], factors[kBatch];
    for (int i = 0; i < kBatch; ++i) {
      const int vector = first + own_vector(i);
      values[i] = {vector < vectors, d.out + vector * kVectorBytes};
      factors[i] = {vector < vectors, d.factors + vector * kVectorBytes};
    }
    receive(values, factors);
    for (int i = 0; i < kBatch; ++i) {
      const auto o = values[i].template as<Values>(), own = factors[i].template as<Values>();
      Squares squares;
      squares.add<8>(o);
      const float scale = rsqrtf(warp_reduce<delta::kMaxDim / 8>(squares.sum(), Sum{}) / delta::kMaxDim + d.eps);
      if (first + own_vector(i) < vectors)
        c.x_vector(first + own_vector(i)) = make_vector<T>([&](int j) { return float(o[j]) * scale * float(own[j]); });
    }
  }
}

/// Each half of the warps prepares a piece, and leaves it where x was.
template <class T>
WOOTZ_DEVICE void run(Consumer<T>& c, const DeltaPhase& d) {
  constexpr int kAtOnce = kConsumers / (kKinds + 1);
  const delta::Request r = d.batch.request(0);
  DeltaInputs* const inputs = &shared<DeltaInputs>(c.x());
  const int kind = c.warp % (kKinds + 1), half = c.warp / (kKinds + 1);
#pragma unroll 1
  for (int first = c.block; first < d.pieces; first += kAtOnce * c.blocks) {
    const int index = first + half * c.blocks;
    const float4 own = index < d.pieces && !r.is_padding() ? prepare<T>(d, r, Piece(d, index), kind) : float4{};
    c.sync();
    if (kind < kKinds) {
      reinterpret_cast<float4*>(inputs[half].mixed[kind])[c.lane] = own;
    } else if (c.lane == 0) {
      inputs[half].decay = own.x, inputs[half].beta = own.y;
    }
    c.sync();
#pragma unroll 1
    for (int i = 0; i < kAtOnce && first + i * c.blocks < d.pieces; ++i) {
      const Piece piece(d, first + i * c.blocks);
      d.wide_states ? recur<float>(c, d, r, piece, inputs[i]) : recur<T>(c, d, r, piece, inputs[i]);
    }
  }
  receive_heads(c, d);
}

/// It then moves the histories on, once all the pieces that read them have sent their results.
template <class T>
WOOTZ_DEVICE void run(Finisher<T>& f, const DeltaPhase& d) {
  using Pair = std::array<T, 2>;
#pragma unroll 1
  for (int index = f.block; index < d.pieces; index += f.blocks) {
    const Piece piece(d, index);
    const int column = piece.first_row() + 2 * f.pair;
    const auto weights = bit_cast<Pair>(*reinterpret_cast<const uint32_t*>(d.norm_weight + column));
    Letter<1> letter[1] = {{true, d.z.row(0, piece.key_head) + piece.member * delta::kMaxDim + column}};
    receive(letter);
    auto factor = [&](int i) {
      const auto z = float(letter[0].as<Pair>()[i]);
      return times_sigmoid(z, z) * float(weights[i]);
    };
    f.send_pairs(d.factors, index, {factor(0), factor(1)});
    f.send_pairs(d.out, index, f.take_sums());
  }

  const delta::Request r = d.batch.request(0);
#pragma unroll 1
  for (int index = f.block; index < d.pieces && !r.is_padding(); index += f.blocks) {
    const Piece piece(d, index);
    if (piece.quarter >= kKinds || (piece.quarter != delta::Column::v && piece.member > 0)) continue;
    const int readers = d.group.value() * kHeadPieces;
    Letter<1> sent[1] = {{f.lane < readers, d.out + (piece.key_head * readers + f.lane) * kWarpTileRows * sizeof(T)}};
    receive(sent);
    piece.history(d, r, piece.quarter)
        .save(
            [&](const uint16_t* from) {
              return from ? __ldcg(reinterpret_cast<const uint2*>(from) + f.lane) : uint2{};
            },
            [&](uint16_t* to, uint2 row) { reinterpret_cast<uint2*>(to)[f.lane] = row; });
  }
}

}  // namespace wootz::persistent
