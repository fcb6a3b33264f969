// Which pieces a block takes. It follows from the lengths, on the device, so one captured graph serves any batch.
#pragma once

#include "ops/attention/params.cuh"
#include "ops/attention/share.cuh"

namespace wootz {

/// If kClaims, one warp of a block comes back for more.
template <bool kClaims>
class Queue {
 public:
  WOOTZ_DEVICE explicit Queue(const PassParams& params) : p(params), s(params.schedule) {}

  /// False if there are no more.
  WOOTZ_DEVICE bool next(Piece& piece) {
#pragma unroll 1
    while (kClaims || !begun_) {
      const unsigned ticket =
          begun_ ? gridDim.x + uniform(lane_index() == 0 ? atomicAdd(s.claimed, 1) : 0) : blockIdx.x;
      begun_ = true;
      if (ticket >= s.blocks) break;
      piece = s.queue[ticket];
      if (uniform(piece.count) == 0) break;
      if (uniform(piece.index < piece.count)) return true;
    }
    return false;
  }

  /// Adds what only the results need.
  WOOTZ_DEVICE void describe(Piece& piece) const {
    piece.k_scale = p.k_scale[piece.kv_head], piece.v_scale = p.v_scale[piece.kv_head];
  }

 private:
  const PassParams& p;
  const Schedule& s;
  bool begun_ = false;
};

/// A share or a queue, as the pass has it. It is for whole warps, one of which has thread 0.
template <bool kClaims>
class Walk {
 public:
  WOOTZ_DEVICE explicit Walk(const PassParams& p)
      : balanced_(p.schedule.pass.balanced), share_(p.schedule, p.batch), queue_(p) {}

  /// Comes first, and may already find a piece.
  WOOTZ_DEVICE bool begin(Piece& piece) { return balanced_ && share_.begin(piece); }

  WOOTZ_DEVICE bool next(Piece& piece) { return balanced_ ? share_.next(piece) : queue_.next(piece); }

  WOOTZ_DEVICE bool is_ending() const { return balanced_ ? share_.is_ending() : !kClaims; }

  WOOTZ_DEVICE void describe(Piece& piece) const {
    queue_.describe(piece);
    if (balanced_) share_.describe(piece);
  }

 private:
  const bool balanced_;
  Share share_;
  Queue<kClaims> queue_;
};

}  // namespace wootz
