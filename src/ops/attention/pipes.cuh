// How the kernels on `wgmma` lay out shared memory: as pipes from a warpgroup that feeds to those that multiply.
#pragma once

#include "device/ring.cuh"
#include "device/wgmma.cuh"
#include "ops/attention/maps.cuh"
#include "ops/attention/tile.cuh"
#include "ops/attention/walk.cuh"

namespace wootz {

/// Shared memory begins with the pipes' barriers, and then the pieces that have been announced.
inline constexpr int kPipeBarrierBytes = 64, kPiecesAt = 256, kFirstTileAt = 1024;

/// Where a block's pipes are.
struct PipeMemory {
  SharedAddress base;
  int all_lanes;  ///< Whether all lanes arrive on barriers, as in `RingLayout`.
};

/// A warp's end of a ring, whose shape is fixed so that no address needs arithmetic between two products.
template <int kNumber, int kOffset, int kStageCount, int kStageBytes>
class Pipe {
  static_assert(2 * kStageCount * Barrier::kBytes <= kPipeBarrierBytes &&
                (kNumber + 1) * kPipeBarrierBytes <= kPiecesAt);

 public:
  static constexpr int kStages = kStageCount, kEnd = kOffset + kStages * kStageBytes;

  template <int kNextStages, int kNextBytes>
  using Next = Pipe<kNumber + 1, round_up(kEnd, kFirstTileAt), kNextStages, kNextBytes>;

  WOOTZ_DEVICE explicit Pipe(PipeMemory memory) : memory_(memory) {}

  /// By one thread. The counts are of warps.
  WOOTZ_DEVICE void init(int fillers, int drainers) const {
    const int lanes = memory_.all_lanes ? kWarp : 1;
    for (int i = 0; i < 2 * kStages; ++i) barrier(i).init((i < kStages ? fillers : drainers) * lanes);
  }

  WOOTZ_DEVICE SharedAddress stage() const { return memory_.base + kOffset + at_.slot * kStageBytes; }
  WOOTZ_DEVICE Barrier filled() const { return barrier(at_.slot); }

  WOOTZ_DEVICE void advance() {
    const bool last = at_.slot == kStages - 1;
    at_ = {last ? 0 : at_.slot + 1, at_.parity ^ last};
  }

  // For the end that fills.
  WOOTZ_DEVICE bool has_room() const { return __all_sync(~0U, drained().has_ended(at_.parity ^ 1)); }
  WOOTZ_DEVICE SharedAddress claim() const { return drained().wait(at_.parity ^ 1), stage(); }
  WOOTZ_DEVICE void deliver() { arrive_as_warp(filled(), memory_.all_lanes), advance(); }

  // For the end that drains.
  WOOTZ_DEVICE bool has_stage() const { return __all_sync(~0U, filled().has_ended(at_.parity)); }
  WOOTZ_DEVICE SharedAddress take() const { return filled().wait(at_.parity), stage(); }
  WOOTZ_DEVICE void hand_back() { arrive_as_warp(drained(), memory_.all_lanes), advance(); }

 private:
  WOOTZ_DEVICE Barrier barrier(int i) const {
    return {memory_.base + kNumber * kPipeBarrierBytes + i * Barrier::kBytes};
  }
  WOOTZ_DEVICE Barrier drained() const { return barrier(kStages + at_.slot); }

  const PipeMemory memory_;
  RingCursor at_;
};

using Pieces = Pipe<0, kPiecesAt, 4, sizeof(Piece)>;

inline constexpr int kFeedWarps = wgmma::kWarps;

template <class T>
struct FedParams : AttentionParams<T> {
  CacheMaps maps;
  int all_lanes = under_sanitizer();

  /// Threads must widen FP8.
  FedParams(const Attention& a, const Schedule& schedule)
      : AttentionParams<T>(a, schedule), maps(a.fp8() ? CacheMaps() : CacheMaps(a, schedule.team.keys / kFeedWarps)) {}
};

/// How a kernel begins. One thread calls `init(memory)`, for the other pipes.
template <class T, class Init>
WOOTZ_DEVICE PipeMemory begin_piped(const FedParams<T>& p, Init init) {
  const PipeMemory memory{uniform(dynamic_shared_memory()), p.all_lanes};
  if (warp_index() == 1 && elect()) Pieces(memory).init(1, blockDim.x / kWarp), init(memory), publish_barriers();
  if (warp_index() == 2 && p.maps.box_keys && elect()) p.maps.prefetch();
  warm_parameters<AttentionParams<T>>(p);
  __syncthreads();
  pdl::release_and_wait();
  return memory;
}

/// By the block's first warp, which may have `found` the piece already. One without rows is the end.
template <class Walk>
WOOTZ_DEVICE void announce(Walk& walk, Pieces& pieces, Piece piece = {}, bool found = false) {
  found || walk.next(piece) ? walk.describe(piece) : void(piece.rows = 0);
  const SharedAddress place = pieces.claim();
  if (lane_index() == 0) shared<Piece>(place) = piece;
  pieces.deliver();
}

/// Calls `visit(piece)` for all that are announced.
template <class Visit>
WOOTZ_DEVICE void for_each_piece(Pieces pieces, Visit visit) {
#pragma unroll 1
  for (;; pieces.hand_back()) {
    const Piece& piece = shared<Piece>(pieces.take());
    if (uniform(piece.rows) == 0) return;
    visit(piece);
  }
}

}  // namespace wootz
