// MLA for many heads, on Hopper's `wgmma`. From 128 rows on, the tensor cores are as much a bound as memory is.
//
// The sums of 64 rows fill half an SM's registers, so the work is divided by kind. One warpgroup holds the queries in
// registers, and turns keys into weights. Two hold half the sums each. That leaves shared memory to three stages of
// keys, and a stage's weights replace its rope columns, which are no values. The second half of the sums is started a
// step late, to keep the tensor cores busy during the softmax. No registers are left for a fourth warpgroup, so that
// half, which is the last to read a stage, also refills it.

#include "ops/attention/feed.cuh"
#include "ops/attention/softmax.cuh"
#include "ops/mla/kernels.h"

namespace wootz {
namespace {

constexpr int kRows = wgmma::kRows, kKeys = 64, kStages = 3;
constexpr int kDim = kLatentDim + kRopeDim, kHalves = 2, kHalfDim = kLatentDim / kHalves;
constexpr int kWarps = (1 + kHalves) * wgmma::kWarps, kThreads = kWarps * kWarp;

/// A piece's queries pass through the same ring, before its keys.
using Tile = RowTile<kKeys>;
constexpr int kRopeAt = Tile::bytes(2 * kLatentDim);
static_assert(kRows == kKeys && kKeys == kRopeDim);

/// What goes with a step's weights, for the two rows of each four lanes.
struct alignas(16) StepFactors {
  RowFactors shrink;
  RowFactors result;  ///< After the last step.
};

/// Shared memory begins with the queries' rope columns.
template <class T>
struct Params : FedParams<T> {
  PipeLayout tiles;
  PipeLayout weighed[kHalves];  ///< A stage of either is free when that of `tiles` is. The first holds StepFactors.
  int ahead, late;
};

WOOTZ_DEVICE StepFactors& factors_of(const Pipe& weighed) {
  return shared<StepFactors>(weighed.stage() + threadIdx.x % wgmma::kThreads / 4 * sizeof(StepFactors));
}

WOOTZ_DEVICE int tiles_of(const Piece& piece) {
  const int steps = uniform(piece.steps<kKeys>());
  return steps + (steps > 0);
}

/// The first warpgroup.
template <class T>
class Weigher {
 public:
  WOOTZ_DEVICE Weigher(const Params<T>& params, SharedAddress memory, int warp)
      : p(params), memory(memory), warp(warp), tiles(p.tiles, memory) {}

  WOOTZ_DEVICE void run() {
    for_each_piece({p.pieces, memory}, [&](const Piece& piece) { weigh(piece); });
  }

 private:
  using Scores = float[kKeys / 2];
  static constexpr int kLast = kLatentDim / 16 - 1;

  /// For the tile before the present one.
  WOOTZ_DEVICE Pipe weighed(int half) const { return tiles.beside(p.weighed[half], memory, /*before=*/true); }

  WOOTZ_DEVICE void weigh(const Piece& piece) {
    Softmax<T, /*kMayCap=*/false> softmax(p, piece, warp * kWarpRows);
    int steps = uniform(piece.steps<kKeys>());
    if (steps == 0) return void(softmax.finish());
    load_queries();
    weighed(0).deliver();
    if (!p.late) weighed(1).deliver();

#pragma unroll 1
    for (int key = piece.first_key<kKeys>();; key += kKeys) {
      const Tile keys{tiles.take()};
      Scores scores;
      start_scores(scores, keys);
      if (p.late) weighed(1).deliver();
      wgmma::wait<0>();
      wgmma::hold(scores);
      trade_queries();
      const RowFactors shrink = softmax.weigh(scores, key);
      store_weights(scores, keys);
      tiles.advance();
      if (lane_index() % 4 == 0) factors_of(weighed(0)).shrink = shrink;
      if (--steps == 0) break;
      weighed(0).deliver();
      if (!p.late) weighed(1).deliver();
    }
    const RowFactors result = softmax.finish();
    if (lane_index() % 4 == 0) factors_of(weighed(0)).result = result;
    weighed(0).deliver(), weighed(1).deliver();
  }

  WOOTZ_DEVICE void load_queries() {
    const Tile tile{tiles.take()}, rope{memory};
    const int row = warp * kWarpRows + lane_index() % 16, side = lane_index() / 16;
#pragma unroll
    for (int i = 0; i < kRopeDim / 8; i += 2) {
      shared<uint4>(rope.at(row, i + side)) = shared<uint4>(tile.at(row, kLatentDim / 8 + i + side));
    }
#pragma unroll
    for (int i = 0; i < kLatentDim / 16; ++i) q[i] = load_matrices(tile.at(row, 2 * i + side));
    publish_shared();
    sync_some(wgmma::kThreads);
    tiles.advance();
  }

  /// The first 24 registers cannot be operands, which leaves room for all of `q` but one. So two take turns.
  WOOTZ_DEVICE void trade_queries() {
    uint4 &a = q[0], &b = q[kLast];
    auto trade = [](uint32_t& x, uint32_t& y) {
      asm volatile("xor.b32 %0, %0, %1; xor.b32 %1, %0, %1; xor.b32 %0, %0, %1;" : "+r"(x), "+r"(y)::"memory");
    };
    trade(a.x, b.x), trade(a.y, b.y), trade(a.z, b.z), trade(a.w, b.w);
  }

  WOOTZ_DEVICE void start_scores(Scores& scores, Tile keys) {
    const wgmma::Operand rope(memory), k(keys.address);
    wgmma::begin();
    wgmma::multiply<T, /*kAdd=*/false>(scores, q[0], k);
    wgmma::commit();
#pragma unroll
    for (int i = 1; i < kLast; ++i) wgmma::multiply<T>(scores, q[i], k + Tile::depth(i));
    wgmma::commit();
    wgmma::wait<1>();
    trade_queries();
    wgmma::begin();
    wgmma::multiply<T>(scores, q[0], k + Tile::depth(kLast));
#pragma unroll
    for (int i = 0; i < kRopeDim / 16; ++i) {
      wgmma::multiply<T>(scores, rope + Tile::depth(i), k + (kRopeAt + Tile::depth(i)));
    }
    wgmma::commit();
  }

  WOOTZ_DEVICE void store_weights(const Scores& scores, Tile keys) const {
    sync_some(wgmma::kThreads);  // The other warps read these keys too.
    const Tile weights{keys.address + kRopeAt};
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      const uint4 w = weights_operand<T>(scores + 8 * i);
      wgmma::store_matrices(weights.at(warp * kWarpRows + lane_index() % 16, 2 * i + lane_index() / 16),
                            {w.x, w.y, w.z, w.w});
    }
    publish_shared();
  }

  const Params<T>& p;
  const SharedAddress memory;
  const int warp;
  Pipe tiles;
  uint4 q[kLatentDim / 16];
};

/// The feed, in turns between a warp's products.
template <class T>
class Refiller {
 public:
  WOOTZ_DEVICE Refiller(const Params<T>& params, SharedAddress memory, int warp)
      : p(params), feed(p, warp), pieces(p.pieces, memory), tiles(p.tiles, memory) {}

  /// Fills the stages that this warp is done with, as far as pieces are known.
  WOOTZ_DEVICE void top_up(bool drained) {
    held -= drained;
#pragma unroll 1
    while (held < kStages && (next > 0 || pieces.has_stage())) {
      const Piece& piece = shared<Piece>(pieces.stage());
      if (uniform(piece.rows) == 0) break;
      const int count = tiles_of(piece);
      if (count > 0) {
        const Slot own = slot;
        slot = feed.look_up(piece, next);
        next == 0 ? feed.template put_queries<kRows, kLatentDim, kRopeDim>(tiles, piece)
                  : feed.template put_cached<kDim>(tiles, p.k, p.k_map, 0, own);
        ++held;
      }
      if (++next >= count) next = 0, pieces.advance();
    }
    if (p.ahead) prefetch();
    feed.flush();
  }

 private:
  /// A stage is free too late to wait for memory.
  WOOTZ_DEVICE void prefetch() const {
    const uint32_t index = p.index_of(p.k, slot, 0);
    if (p.ahead == 2) {
      const int page = uniform(slot.page), offset = uniform(slot.offset);
      if (p.box_keys && page >= 0 && elect()) {
        for (int byte = 0; byte < 2 * kDim; byte += kLineBytes) p.k_map.prefetch_to_l2({byte, offset, 0, page}, Eviction::normal);
      }
      return;
    }
    const char* from = p.k.at(index, lane_index() / 16 * kLineBytes);
#pragma unroll
    for (int byte = 0; byte < 2 * kDim; byte += 2 * kLineBytes) {
      if (index != Rows::kNone && byte + lane_index() / 16 * kLineBytes < p.k.bytes) asm volatile("prefetch.global.L2 [%0];" ::"l"(from + byte));
    }
  }

  const Params<T>& p;
  Feed<T, kKeys> feed;
  Pipe pieces, tiles;
  int held = 0;  ///< The stages filled and not yet read.
  int next = 0;  ///< Of the piece's tiles.
  Slot slot;     ///< In that tile.
};

template <class T>
WOOTZ_DEVICE void add_values(float (&sums)[kHalfDim / 2], SharedAddress tile, int half) {
  const wgmma::Operand weights(tile + kRopeAt), v(tile + half * Tile::bytes(2 * kHalfDim), Tile::kPanelBytes);
  wgmma::hold(sums);
  wgmma::begin();
#pragma unroll
  for (int i = 0; i < kKeys / 16; ++i) {
    wgmma::multiply<T, true, /*kByColumns=*/true>(sums, weights + Tile::depth(i), v + 16 * i * kLineBytes);
  }
  wgmma::commit();
  wgmma::wait<0>();
  wgmma::hold(sums);
}

/// The other two warpgroups. `between(drained)` is called before a piece's first tile and after each.
template <int kHalf, class T, class Between>
WOOTZ_DEVICE void sum_half(const Params<T>& p, const Piece& piece, Pipe& tiles, SharedAddress memory, int warp,
                           Between between) {
  float sums[kHalfDim / 2] = {};
  RowFactors result = {};
  const int count = tiles_of(piece);
#pragma unroll 1
  for (int tile = 0;; ++tile) {
    between(tile > 0);
    if (tile == count) break;
    const Pipe weighed = tiles.beside(p.weighed[kHalf], memory);
    weighed.take();
    if (tile > 0) {
      RowFactors(factors_of(weighed).shrink).apply(sums);
      add_values<T>(sums, tiles.take(), kHalf);
      if (tile == count - 1) result = factors_of(weighed).result;
    }
    tiles.hand_back();
  }
  store_rows(p, piece, warp * kWarpRows, kHalf * kHalfDim, sums, result);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1) mla_kernel(const __grid_constant__ Params<T> p) {
  const int group = warp_index() / wgmma::kWarps, warp = warp_index() % wgmma::kWarps;
  const SharedAddress memory = uniform(dynamic_shared_memory());
  begin_piped(p, p.tiles, p.weighed[0], p.weighed[1]);
  Pipe pieces(p.pieces, memory), tiles(p.tiles, memory);
  if (group == 0) {
    // Pieces are announced one ahead, so that their first tiles can be fed early.
    wgmma::shrink_to<160>();
    Walk</*kClaims=*/true> walk(p);
    Pipe announced = pieces;
#pragma unroll 1
    for (bool first = true;; first = false) {
      if (warp == 0) announce(walk, announced);
      if (first) continue;
      const Piece& piece = shared<Piece>(pieces.take());
      if (uniform(piece.rows) == 0) break;
      sum_half<0>(p, piece, tiles, memory, warp, [](bool) {});
      pieces.hand_back();
    }
  } else if (group == 1) {
    wgmma::shrink_to<160>();
    Refiller<T> refiller(p, memory, warp);
    for_each_piece(pieces, [&](const Piece& piece) {
      sum_half<1>(p, piece, tiles, memory, warp, [&](bool drained) { refiller.top_up(drained); });
    });
  } else {
    wgmma::grow_to<184>();
    Weigher<T>(p, memory, warp).run();
  }
}

template <class T>
void launch_mla(Context& context, const Attention& a, const Pass& pass) {
  const int sms = static_cast<int>(context.info().sms);
  const Team team{
      .rows = kRows, .keys = kKeys, .blocks = KNOB("SMS", sms), .overhead = KNOB("OV", 2), .split_cost = KNOB("SC", 8), .least = KNOB("LE", 2)};
  Params<T> p{{a, schedule_of(a, pass, team), kWarps},
              pipe_of(kStages, Tile::bytes(kDim * sizeof(T)), kFeedWarps, kHalves * wgmma::kWarps),
              {pipe_of(kStages, kRows / 2 * sizeof(StepFactors), wgmma::kWarps, 1)},
              KNOB("AH", 0),
              KNOB("LATE", 1)};
  const int bytes = place_pipes(Tile::kPanelBytes, p.tiles, p.weighed[0], p.pieces);
  p.weighed[1] = p.weighed[0];
  p.weighed[1].barriers_offset = bytes - p.weighed[1].offset;
  const Grid grid{.blocks = pass.balanced ? p.schedule.blocks : std::min<int64_t>(p.schedule.blocks, sms),
                  .threads = kThreads,
                  .shared_memory = bytes + (2 * kStages + 1) * Barrier::kBytes};
  if (grid.shared_memory > context.info().shared_memory) return cuda_mla_pass(context, a, pass);
  launch_pass<mla_kernel<T>>(context, a, grid, p);
}

}  // namespace

void sm90a_mla(Context& context, const Attention& a) {
  with_16bit_type(a.q.dtype, [&]<class T>() {
    for (const Pass& pass : passes_of(a)) {
      pass.rows > KNOB("FEW", kFewMlaRows) ? launch_mla<T>(context, a, pass) : cuda_mla_pass(context, a, pass);
    }
  });
}

}  // namespace wootz
