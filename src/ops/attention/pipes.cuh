// How the kernels on `wgmma` lay out shared memory: as pipes from a warpgroup that feeds to those that multiply.
#pragma once

#include <numeric>

#include "device/bulk_copy.cuh"
#include "device/ring.cuh"
#include "device/wgmma.cuh"
#include "ops/attention/tile.cuh"
#include "ops/attention/walk.cuh"

namespace wootz {

struct PipeLayout : RingLayout {
  int offset;
  int fillers, drainers;  ///< In warps.
};

/// Places pipes one after another, with their barriers at the end. Give those with the widest alignment first.
template <class... Layouts>
int place_pipes(int offset, Layouts&... pipes) {
  ((pipes.offset = offset, offset += pipes.stages * pipes.stage_bytes), ...);
  ((pipes.barriers_offset = offset - pipes.offset, offset += (2 * pipes.stages + 1) * Barrier::kBytes), ...);
  return offset;
}

inline PipeLayout pipe_of(int stages, int stage_bytes, int fillers, int drainers) {
  return {{stages, stage_bytes}, 0, fillers, drainers};
}

/// A warp's end of a ring.
class Pipe {
 public:
  WOOTZ_DEVICE Pipe(const PipeLayout& layout, SharedAddress memory) : ring_{layout, memory + layout.offset} {}

  /// By one warp.
  WOOTZ_DEVICE static void init(const PipeLayout& layout) {
    Pipe(layout, dynamic_shared_memory()).ring_.init(layout.fillers * layout.draining_lanes, layout.drainers);
  }

  WOOTZ_DEVICE SharedAddress stage() const { return ring_.stage(at_.slot); }
  WOOTZ_DEVICE Barrier filled() const { return ring_.filled(at_.slot); }
  WOOTZ_DEVICE void advance() { ring_.advance(at_); }

  /// The same place in a pipe that moves in step with this one, or the stage before it.
  WOOTZ_DEVICE Pipe beside(const PipeLayout& layout, SharedAddress memory, bool before = false) const {
    Pipe other(layout, memory);
    other.at_ = {before ? (at_.slot ? at_.slot : layout.stages) - 1 : at_.slot, at_.parity ^ (before && !at_.slot)};
    return other;
  }

  // For the end that fills.
  WOOTZ_DEVICE bool has_room() const { return __all_sync(~0U, ring_.drained(at_.slot).has_ended(at_.parity ^ 1)); }
  WOOTZ_DEVICE SharedAddress claim() const { return ring_.drained(at_.slot).wait(at_.parity ^ 1), stage(); }
  WOOTZ_DEVICE void deliver() {
    __syncwarp();
    if (ring_.drains()) filled().arrive();
    advance();
  }

  // For the end that drains.
  WOOTZ_DEVICE bool has_stage() const { return __all_sync(~0U, filled().has_ended(at_.parity)); }
  WOOTZ_DEVICE SharedAddress take() const { return filled().wait(at_.parity), stage(); }
  WOOTZ_DEVICE void hand_back() { ring_.hand_back(at_.slot), advance(); }

 private:
  const Ring ring_;
  RingCursor at_;
};

inline constexpr int kFeedWarps = wgmma::kWarps;

template <class T>
struct FedParams : AttentionParams<T> {
  TensorMap k_map, v_map;
  int box_keys;  ///< Of one copy by the engine, or 0 if that cannot serve this cache.
  PipeLayout pieces;

  FedParams(const Attention& a, const Schedule& schedule, int warps)
      : AttentionParams<T>(a, schedule), pieces(pipe_of(4, sizeof(Piece), 1, warps)) {
    const int64_t warp_keys = schedule.team.keys / kFeedWarps;
    box_keys = static_cast<int>(a.page_table ? std::gcd(a.k_cache.shape[1], warp_keys) : warp_keys);
    if (a.fp8() || box_keys < 8 || !mappable(a.k_cache) || !mappable(a.v_cache)) box_keys = 0;
    if (box_keys) k_map = map_of(a.k_cache), v_map = map_of(a.v_cache);
  }

 private:
  static bool mappable(const Tensor& cache) {
    auto fits = [&](int d) { return cache.shape[d] == 1 || (cache.strides[d] > 0 && cache.strides[d] >> 38 == 0); };
    return cache.elements() && cache.shape[0] <= INT32_MAX && cache.shape[1] <= INT32_MAX && fits(0) && fits(1) &&
           fits(2);
  }

  TensorMap map_of(const Tensor& cache) const {
    const Tensor t = bytes_of(cache);
    return {t.data,
            t.shape[3] * int64_t{sizeof(T)},
            {{t.shape[1], t.strides[1], box_keys}, {t.shape[2], t.strides[2]}, {t.shape[0], t.strides[0]}}};
  }
};

/// How a kernel with these pipes begins.
template <class T, class... Layouts>
WOOTZ_DEVICE void begin_piped(const FedParams<T>& p, const Layouts&... pipes) {
  if (warp_index() == 0) Pipe::init(p.pieces), (Pipe::init(pipes), ...), publish_barriers();
  if (p.box_keys && warp_index() == 1 && elect()) p.k_map.prefetch(), p.v_map.prefetch();
  warm_parameters<AttentionParams<T>>(p);
  __syncthreads();
  pdl::release_and_wait();
}

/// By the block's first warp. A piece without rows is the end.
WOOTZ_DEVICE void announce(Walk<true>& walk, Pipe& pieces) {
  Piece piece;
  walk.next(piece) ? walk.describe(piece) : void(piece.rows = 0);
  const SharedAddress place = pieces.claim();
  if (lane_index() == 0) shared<Piece>(place) = piece;
  pieces.deliver();
}

/// Calls `visit(piece)` for all that are announced.
template <class Visit>
WOOTZ_DEVICE void for_each_piece(Pipe pieces, Visit visit) {
#pragma unroll 1
  for (;; pieces.hand_back()) {
    const Piece& piece = shared<Piece>(pieces.take());
    if (uniform(piece.rows) == 0) return;
    visit(piece);
  }
}

}  // namespace wootz
