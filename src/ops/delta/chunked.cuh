// The delta rule 64 tokens at a time, which is bound by the tensor cores. A block has a head of a request.
//
// Let c be the running sum of the decays' logarithms within a chunk, R[s, t] = exp(c[t] - c[s]) for s <= t, and B the
// betas. With a row for each value and a column for each token, and S as the chunk finds it:
//
//   U = (V - S K^T exp(c)) M        where M = B (I + N)^-1, and N is (K K^T * R) B above the diagonal
//   O = S Q^T exp(c) + U P          where P = K Q^T * R
//   S = S exp(c[last]) + (U * R[:, last]) K
//
// M and P do not depend on S, so a team of four producer warps makes those ahead of time. Where the registers allow,
// another team loads the chunks for them. Each consumer warp keeps 16 rows of S in its accumulators, from where they
// are the left operand of the next product. Rows never meet, so consumers never wait for each other. With few heads,
// two blocks take half the rows each. That leaves room for a second team of producers, whose chain of short steps is
// the longer, and the two take turns.
//
// Where keys are alike, the roundings of M all lean the same way, and add up over a chunk. So in bfloat16 it is the sum
// of two matrices.
//
// `Cores` multiplies, on `wgmma` or on `mma.sync`.
#pragma once

#include <array>
#include <numbers>

#include "device/barrier.cuh"
#include "device/copy.cuh"
#include "device/launch.cuh"
#include "device/reduce.cuh"
#include "device/row_tile.cuh"
#include "device/vector.cuh"
#include "ops/delta/inverse.cuh"
#include "ops/delta/problem.h"

namespace wootz::delta {

inline constexpr int kTeam = 4 * kWarp;  ///< One of consumers has 64 rows.
inline constexpr int kTeamRows = 64, kMostStages = 3;

using KeyTile = RowTile<2 * kChunk>;  ///< K, and Q below it.

/// Accumulators with a column for each token.
using ByToken = float[kChunk / 2];

struct Stage {
  /// Of each token.
  struct Factors {
    float sums[kChunk];   ///< c, to base 2.
    float betas[kChunk];  ///< Times -1 / scale.
    float decays[kChunk], scaled_decays[kChunk], to_last[kChunk];
  };

  static constexpr int kValuesAt = KeyTile::bytes(2 * kMaxDim), kMixAt = kValuesAt + ChunkTile::bytes(2 * kMaxDim);
  static constexpr int kRestAt = kMixAt + ChunkTile::kPanelBytes, kScoresAt = kRestAt + ChunkTile::kPanelBytes;
  static constexpr int kFactorsAt = kScoresAt + ChunkTile::kPanelBytes;
  static constexpr int kBytes = round_up(kFactorsAt + sizeof(Factors), 1024);

  SharedAddress address;

  WOOTZ_DEVICE KeyTile keys() const { return {address}; }
  WOOTZ_DEVICE ChunkTile values() const { return {address + kValuesAt}; }  ///< V, and then O.
  WOOTZ_DEVICE ChunkTile mix() const { return {address + kMixAt}; }        ///< M.
  WOOTZ_DEVICE ChunkTile rest() const { return {address + kRestAt}; }      ///< -N, and then what rounding took from M.
  WOOTZ_DEVICE ChunkTile scores() const { return {address + kScoresAt}; }  ///< P, times the scale.
  WOOTZ_DEVICE Factors& factors() const { return shared<Factors>(address + kFactorsAt); }
};

/// A place in the ring of stages. Shared memory has its barriers, and then the stages.
class Ring {
 public:
  static constexpr int bytes(int stages) { return kStagesAt + stages * Stage::kBytes; }

  WOOTZ_DEVICE Ring(SharedAddress memory, int stages) : memory_(memory), stages_(stages) {}

  WOOTZ_DEVICE Stage stage() const { return {memory_ + kStagesAt + slot_ * Stage::kBytes}; }
  WOOTZ_DEVICE Barrier loaded() const { return {memory_ + 3 * slot_ * Barrier::kBytes}; }
  WOOTZ_DEVICE Barrier prepared() const { return {loaded().address + Barrier::kBytes}; }
  WOOTZ_DEVICE Barrier empty() const { return {prepared().address + Barrier::kBytes}; }
  WOOTZ_DEVICE uint32_t parity() const { return parity_; }

  WOOTZ_DEVICE void advance() {
    if (++slot_ == stages_) slot_ = 0, parity_ ^= 1;
  }

 private:
  static constexpr int kStagesAt = 1024;

  const SharedAddress memory_;
  const int stages_;
  int slot_ = 0;
  uint32_t parity_ = 0;
};

template <class T>
struct ChunkedParams {
  Batch batch;
  Heads heads;
  Gates<T> gates;
  View<const T, 3> kinds[3];
  View<char, 4> states;
  View<T> out;
  Divisor head_blocks, group, key_heads;
  int stages, producers, consumers;  ///< The last two are teams.
  bool wide_states;
  float scale, log_scale;
};

/// A block's share of the batch.
struct Job {
  Request r;
  int key_head, member, value_head, first_row;

  template <class T>
  WOOTZ_DEVICE Job(const ChunkedParams<T>& p, unsigned block) {
    const int head = block / p.head_blocks;
    r = p.batch.request(head / p.group / p.key_heads);
    key_head = head / p.group % p.key_heads, member = head % p.group, value_head = key_head * p.heads.group + member;
    first_row = block % p.head_blocks * kTeamRows;
  }

  /// Where the state is next stored, counted from the request's first token. A chunk ends there.
  WOOTZ_DEVICE int stop_after(int first) const { return first < r.checkpoint ? r.checkpoint : r.tokens.size(); }

  WOOTZ_DEVICE int tokens_from(int first) const { return min(stop_after(first) - first, kChunk); }
};

/// Three warps of a team copy Q, K and V, and the fourth works out the factors.
template <class T>
class Loader {
 public:
  WOOTZ_DEVICE Loader(const ChunkedParams<T>& params, const Job& job, Ring ring) : p(params), job(job), ring(ring) {}

  WOOTZ_DEVICE void run() {
#pragma unroll 1
    while (load_next()) continue;
    finish_copies();
  }

  /// Starts on a chunk, if one is left.
  WOOTZ_DEVICE bool load_next() {
    if (first >= job.r.tokens.size()) return false;
    const int count = job.tokens_from(first), kind = warp_index();
    kind <= Column::v ? copy_rows(kind, count) : write_factors(count);
    first += count, ring.advance();
    return true;
  }

 private:
  static constexpr float kLeastLog = -48;  ///< That forgets all, and keeps the sums precise.

  /// Rows and columns that the chunk lacks become zeros.
  WOOTZ_DEVICE void copy_rows(int kind, int count) const {
    const bool values = kind == Column::v;
    const int panels = values ? p.consumers : 2, panel_bytes = values ? ChunkTile::kPanelBytes : KeyTile::kPanelBytes;
    const int width = values ? p.heads.value_dim - job.first_row : p.heads.key_dim;
    const int64_t pitch = p.kinds[kind].strides[0];
    const T* from = p.kinds[kind].row(job.r.tokens.begin + first, job.key_head) +
                    (values ? job.member * p.heads.value_dim + job.first_row : 0);
    // So that the stage, once it is free, need not wait for memory.
    for (int i = 0; i < 4; ++i) {
      const int row = lane_index() + i / 2 * kWarp, column = i % 2 * 64;
      if (row < count && i % 2 < panels && column < width) prefetch_line(from + row * pitch + column);
    }
    const Stage stage = ring.stage();
    const SharedAddress to =
        values ? stage.values().copy_target(0) : stage.keys().copy_target(kind == Column::q ? kChunk : 0);
    const int column = copied_vector() * 8;
    from += copied_row() * pitch + column;
    ring.empty().wait(ring.parity() ^ 1);
#pragma unroll 4
    for (int row = 0; row < kChunk; row += kCopiedRows, from += kCopiedRows * pitch) {
      for (int i = 0; i < 2; ++i) {
        copy_async_if(i < panels, rows_below(to, row) + i * panel_bytes, from + 64 * i,
                      row + copied_row() < count && column + 64 * i < width ? kVectorBytes : 0);
      }
    }
    ring.loaded().arrive_after_copies();
  }

  /// A lane has two tokens.
  WOOTZ_DEVICE void write_factors(int count) const {
    typename Gates<T>::Raw raw[2];
    for (int i = 0; i < 2; ++i) {
      const int token = job.r.tokens.begin + first + min(2 * lane_index() + i, count - 1);
      raw[i] = p.gates.load(token, job.key_head, job.member);
    }
    const auto rates = p.gates.rates(job.value_head);
    float logs[2], betas[2];
    for (int i = 0; i < 2; ++i) {
      const bool real = 2 * lane_index() + i < count;
      const float log = p.gates.log_decay(raw[i], rates) * std::numbers::log2e_v<float>;
      logs[i] = !real ? 0 : (log < kLeastLog ? kLeastLog : log), betas[i] = real ? p.gates.beta(raw[i]) : 0;
    }
    const float second = warp_scan(logs[0] + logs[1]), sums[2] = {second - logs[1], second};
    const float last = __shfl_sync(~0U, second, kWarp - 1);
    Stage::Factors& factors = ring.stage().factors();
    ring.empty().wait(ring.parity() ^ 1);
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane_index() + i;
      factors.sums[token] = sums[i], factors.betas[token] = __fdividef(-betas[i], p.scale);
      factors.scaled_decays[token] = (factors.decays[token] = fast_exp2(sums[i])) * p.scale;
      factors.to_last[token] = fast_exp2(last - sums[i]);
    }
    ring.loaded().arrive();
  }

  const ChunkedParams<T>& p;
  const Job& job;
  Ring ring;
  int first = 0;  ///< The next chunk's token.
};

template <class T, class Cores>
class Producer {
 public:
  WOOTZ_DEVICE Producer(const ChunkedParams<T>& params, const Job& job, Ring ring)
      : p(params), job(job), ring(ring), warp(warp_index() % 4) {}

  WOOTZ_DEVICE void run() {
    Loader<T> loader(p, job, ring);
    if (!Cores::kLoaders && p.stages == kMostStages) loader.load_next();  // The consumers have one of the others.
    int others = warp_index() / 4 - Cores::kLoaders;                      // The chunks before this team's next.
#pragma unroll 1
    for (int first = 0; first < job.r.tokens.size(); first += job.tokens_from(first), ring.advance()) {
      if (!Cores::kLoaders) loader.load_next();
      if (others-- == 0) {
        others = p.producers - 1;
        ring.loaded().wait(ring.parity());
        Cores::publish();
        prepare(ring.stage());
        Cores::publish();
        ring.prepared().arrive();
      }
    }
  }

 private:
  /// A warp has 16 rows of P and of M.
  WOOTZ_DEVICE void prepare(Stage stage) const {
    const Stage::Factors& factors = stage.factors();
    float products[kChunk];  // K K^T, and then K Q^T.
    Cores::template multiply_keys<T>(products, stage.keys(), warp);
    const int row = 16 * warp + lane_index() / 4;
    const float own_sums[2] = {factors.sums[row] - p.log_scale, factors.sums[row + 8] - p.log_scale};
    Cores::template wait<0>(products);

#pragma unroll
    for (int j = 0; j < kSquares; ++j) {
      Square scores = {}, negated = {};
      if (j >= warp) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int column = 16 * j + i / 2 * 8 + lane_index() % 4 * 2, own = row + i % 2 * 8;
          const float2 sums = pair_at(factors.sums, column), betas = pair_at(factors.betas, column);
          const float first = column >= own ? fast_exp2(sums.x - own_sums[i % 2]) : 0;
          const float second = column + 1 >= own ? fast_exp2(sums.y - own_sums[i % 2]) : 0;
          const float *with_k = products + 8 * j + 2 * i, *with_q = with_k + kChunk / 2;
          scores[i] = make_pair<T>(with_q[0] * first, with_q[1] * second);
          negated[i] = make_pair<Float16>(with_k[0] * (first * betas.x), with_k[1] * (second * betas.y));
        }
        store_square(stage.rest(), warp, j, negated);
      }
      store_square(stage.scores(), warp, j, scores);
    }

    const float betas[2] = {factors.betas[row] * -p.scale, factors.betas[row + 8] * -p.scale};
    auto sync = [&] { sync_named(1 + warp_index() / 4, kTeam); };
    Square rests[kSquares];
    invert(stage.rest(), warp, sync, [&](int j, const float(&inverse)[8]) {
      auto exact = [&](int i) { return inverse[i] * betas[i / 2 % 2]; };
      const Square mix = square_of<T>(exact);
      store_square(stage.mix(), warp, j, mix);
      rests[j] = square_of<T>([&](int i) { return exact(i) - float(bit_cast<std::array<T, 8>>(mix)[i]); });
    });
    if constexpr (!kIsFloat16<T>) {
      sync();
      for (int j = 0; j < kSquares; ++j) store_square(stage.rest(), warp, j, rests[j]);
    }
  }

  const ChunkedParams<T>& p;
  const Job& job;
  Ring ring;
  const int warp;
};

template <class T, class Cores>
class Consumer {
 public:
  WOOTZ_DEVICE Consumer(const ChunkedParams<T>& params, const Job& job, Ring ring)
      : p(params), job(job), ring(ring), warp(warp_index() - (Cores::kLoaders + p.producers) * kTeam / kWarp) {}

  WOOTZ_DEVICE void run() {
    if (!job.r.fresh) {
      for_pairs(job.r.source, []<class Pair>(float* own, const auto* stored, Pair) {
        const Pair pair = Pair::load(stored, 0, 1);
        own[0] = float(pair[0]), own[1] = float(pair[1]);
      });
    }
    for (float& value : state) pin(value);  // Or the loop would keep a second copy, and spill.
#pragma unroll 1
    for (int first = 0; first < job.r.tokens.size();) {
      const int end = job.stop_after(first);
#pragma unroll 1
      do {
        ring.prepared().wait(ring.parity());
        advance(ring.stage(), first, end - first);
        ring.advance();
      } while ((first += kChunk) < end);
      p.batch.for_slots_after(job.r, first = end, [&](int slot) {
        for_pairs(slot, []<class Pair, class State>(const float* own, State* stored, Pair) {
          Pair{State(own[0]), State(own[1])}.store(stored, 0, 1);
        });
      });
    }
  }

 private:
  /// Calls `visit(own, stored, Pair{})` for this thread's pairs of a slot's state.
  template <class Visit>
  WOOTZ_DEVICE void for_pairs(int slot, Visit visit) {
    auto as = [&]<class State>(State) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = job.first_row + 16 * warp + 8 * half + lane_index() / 4;
        auto* stored = reinterpret_cast<State*>(p.states.row(slot, job.value_head, row)) + lane_index() % 4 * 2;
        const int width = row < p.heads.value_dim ? p.heads.key_dim : 0;
#pragma unroll
        for (int j = 0; j < kMaxDim / 8; ++j) {
          if (8 * j < width) visit(state + 4 * j + 2 * half, stored + 8 * j, Vector<State, 2, 2 * sizeof(State)>{});
        }
      }
    };
    p.wide_states ? as(0.0f) : as(T{});
  }

  /// The factor of accumulator i's token.
  WOOTZ_DEVICE static float by_token(const float* factors, int i) {
    const float2 pair = pair_at(factors, i / 4 * 8 + lane_index() % 4 * 2);
    return i % 2 ? pair.y : pair.x;
  }

  /// This warp's columns of 16 tokens, for transposed loads and stores.
  WOOTZ_DEVICE SharedAddress own_values(Stage stage, int j) const {
    return stage.values().at(lane_index() / 16 * 8 + lane_index() % 8, 2 * warp + lane_index() / 8 % 2) +
           16 * j * kLineBytes;
  }

  WOOTZ_DEVICE void advance(Stage stage, int first, int left) {
    const Stage::Factors& factors = stage.factors();
    ByToken known, o, u;
    Cores::template multiply_by_rows<T>(
        known, o, [&](int j) { return square_of<T>([&](int i) { return state[8 * j + i]; }); }, stage.keys());
    Cores::template wait<0>(known, o);

    Square surprises[kSquares];
#pragma unroll
    for (int j = 0; j < kSquares; ++j) {
      const auto values = bit_cast<std::array<T, 8>>(load_matrices_transposed(own_values(stage, j)));
      surprises[j] = square_of<T>(
          [&](int i) { return fmaf(-by_token(factors.decays, 8 * j + i), known[8 * j + i], float(values[i])); });
    }
    Cores::template multiply_by_columns<T, /*kAdd=*/false>(u, surprises, stage.mix());
    if constexpr (!kIsFloat16<T>) Cores::template multiply_by_columns<T, /*kAdd=*/true>(u, surprises, stage.rest());
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) o[i] *= by_token(factors.scaled_decays, i);
    const float decay = factors.decays[kChunk - 1];
    for (float& value : state) pin(value *= decay);
    Cores::template wait<0>(u);

    Square updates[kSquares], lasting[kSquares];
#pragma unroll
    for (int j = 0; j < kSquares; ++j) updates[j] = square_of<T>([&](int i) { return u[8 * j + i]; });
    Cores::template multiply_by_columns<T, /*kAdd=*/true>(o, updates, stage.scores());
#pragma unroll
    for (int j = 0; j < kSquares; ++j)
      lasting[j] = square_of<T>([&](int i) { return u[8 * j + i] * by_token(factors.to_last, 8 * j + i); });
    Cores::template multiply_by_columns<T, /*kAdd=*/true>(state, lasting, stage.keys());
    Cores::template wait<1>(o);
    store_results(stage, o, first, left);
    Cores::template wait<0>(state);
    ring.empty().arrive();
  }

  /// They are transposed on their way through the warp's own part of V.
  WOOTZ_DEVICE void store_results(Stage stage, const ByToken& o, int first, int left) const {
#pragma unroll
    for (int j = 0; j < kSquares; ++j) {
      const Square own = square_of<T>([&](int i) { return o[8 * j + i]; });
      store_matrices</*kTransposed=*/true>(own_values(stage, j), {own[0], own[1], own[2], own[3]});
    }
    __syncwarp();
    const int row = lane_index() / 2, vector = 2 * warp + lane_index() % 2, column = job.first_row + 8 * vector;
    T* to = p.out.row(job.r.tokens.begin + first + row) + job.value_head * p.heads.value_dim + column;
#pragma unroll
    for (int rows = 0; rows < kChunk; rows += 16) {
      store_if(row + rows < left && column < p.heads.value_dim, reinterpret_cast<float4*>(to + rows * p.out.strides[0]),
               shared<float4>(stage.values().at(row, vector) + rows * kLineBytes));
    }
  }

  const ChunkedParams<T>& p;
  const Job& job;
  Ring ring;
  const int warp;
  float state[kMaxDim / 2] = {};
};

template <class T, class Cores>
__global__ void __launch_bounds__((Cores::kLoaders + Cores::kTeams) * kTeam, 1)
    chunked_kernel(const __grid_constant__ ChunkedParams<T> p) {
  const Ring ring(uniform(dynamic_shared_memory()), p.stages);
  if (Ring own = ring; threadIdx.x == 0) {
#pragma unroll 1
    for (int i = 0; i < p.stages; ++i, own.advance())
      own.loaded().init(kTeam), own.prepared().init(kTeam), own.empty().init(p.consumers * kTeam);
  }
  __syncthreads();
  pdl::release_and_wait();
  const Job job(p, blockIdx.x);
  if (!uniform(job.r.is_chunked())) return;
  if (const int team = warp_index() / 4 - Cores::kLoaders; Cores::kLoaders && team < 0) {
    Cores::begin_loader();
    Loader<T>(p, job, ring).run();
  } else if (team < p.producers) {
    Cores::begin_producer();
    Producer<T, Cores>(p, job, ring).run();
  } else {
    Cores::begin_consumer();
    Consumer<T, Cores>(p, job, ring).run();
  }
}

/// `Settings::variant` 1 asks for whole heads, and 2 for halves.
template <class Cores>
void launch_chunked(Context& context, const DeltaRuleArgs& args) {
  const Heads heads(args);
  const int64_t requests = args.lengths.shape[0], variant = context.settings().variant;
  const int64_t long_requests =
      args.max_q_len ? std::min(ceil_div(args.q.shape[0], args.max_q_len), requests) : requests;
  const int teams = ceil_div(heads.value_dim, kTeamRows);
  const bool halves = variant ? variant == 2 : long_requests * heads.value_heads() * teams <= context.info().sms;
  const int head_blocks = halves || teams >= Cores::kTeams ? teams : 1;
  int stages = kMostStages;
  while (stages > 1 && Ring::bytes(stages) > context.info().shared_memory) --stages;
  const int consumers = teams / head_blocks, producers = std::min(Cores::kTeams - consumers, stages);
  with_16bit_type(args.q.dtype, [&]<class T>() {
    const ChunkedParams<T> params{.batch = Batch(args),
                                  .heads = heads,
                                  .gates = Gates<T>(args),
                                  .kinds = {args.q, args.k, args.v},
                                  .states = bytes_of(args.states),
                                  .out = args.out,
                                  .head_blocks = Divisor(head_blocks),
                                  .group = Divisor(heads.group),
                                  .key_heads = Divisor(heads.key_heads),
                                  .stages = stages,
                                  .producers = producers,
                                  .consumers = consumers,
                                  .wide_states = args.states.dtype == DType::float32,
                                  .scale = 1 / std::sqrt(static_cast<float>(heads.key_dim)),
                                  .log_scale = -std::log2(static_cast<float>(heads.key_dim)) / 2};
    const Grid grid{.blocks = requests * heads.value_heads() * head_blocks,
                    .threads = (Cores::kLoaders + producers + consumers) * kTeam,
                    .shared_memory = Ring::bytes(stages)};
    launch<chunked_kernel<T, Cores>>(context, grid, params);
  });
}

}  // namespace wootz::delta
