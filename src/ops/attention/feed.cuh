// The warpgroup that brings 16-bit tiles to `wgmma`. Each warp has a quarter of every tile's rows.
//
// The copy engine takes keys that lie in whole runs of a page. The warp's own threads take the rest: queries, small
// pages, FP8, which they widen, and the ends of a range, where the engine would read unused slots.
#pragma once

#include "ops/attention/pipes.cuh"

namespace wootz {

template <class T, int kKeys>
class Feed {
  static constexpr int kWarpKeys = kKeys / kFeedWarps;
  using Tile = RowTile<kKeys>;

 public:
  WOOTZ_DEVICE Feed(const FedParams<T>& params, int warp) : p(params), warp_(warp) {}

  /// Delivers all that has been put.
  WOOTZ_DEVICE void flush() { finish<0>(); }

  /// The slot of this lane's key in a step.
  WOOTZ_DEVICE Slot look_up(const Piece& piece, int step) const {
    return piece.look_up(p, piece.first_key<kKeys>() + step * kKeys + warp_ * kWarpKeys + lane_index() % kWarpKeys);
  }

  template <int kRows, int kDim>
  WOOTZ_DEVICE void put_queries(Pipe& pipe, const Piece& piece) {
    const RowTile<kRows> tile{claim(pipe)};
#pragma unroll 1
    for (int i = 0; i < kRows / kFeedWarps; i += kCopiedRows) {
      const int row = warp_ * (kRows / kFeedWarps) + i + lane_index() / kLinePieces;
      const Head at(piece, p.schedule.group, row);
#pragma unroll
      for (int line = 0; line < kDim / 8; line += kLinePieces) {
        const int column = 8 * (line + lane_index() % kLinePieces);
        copy_or_zero<kPieceBytes>(tile.at(row, column / 8), p.q.at(at.token, at.head, column),
                                  row < piece.rows && column < p.q.dim);
      }
    }
    defer(pipe, 0);
  }

  template <int kDim>
  WOOTZ_DEVICE void put_cached(Pipe& pipe, const CacheView& cache, const TensorMap& map, int kv_head, Slot slot) {
    const Tile tile{claim(pipe)};
    if (p.box_keys && __all_sync(~0U, p.pages.exists(slot))) {
      if (elect()) pipe.filled().expect(kWarpKeys * kDim * sizeof(T));
#pragma unroll 1
      for (int key = 0; key < kWarpKeys; key += p.box_keys) {
        const int page = __shfl_sync(~0U, slot.page, key), offset = __shfl_sync(~0U, slot.offset, key);
        if (!elect()) continue;
#pragma unroll
        for (int byte = 0; byte < kDim * sizeof(T); byte += kLineBytes) {
          map.copy(tile.at(warp_ * kWarpKeys + key & -8, byte / kPieceBytes), {byte, offset, kv_head, page},
                   pipe.filled(), Eviction::normal);
        }
      }
      pipe.deliver();
      return finish<0>();
    }

    const char* own = p.pages.row(cache.rows, slot, kv_head);
#pragma unroll 1
    for (int first = 0; first < kWarpKeys; first += kCopiedRows) {
      const int key = first + lane_index() / kLinePieces, row = warp_ * kWarpKeys + key;
      const char* from = pointer_of(key, own);
      p.fp8 ? copy_row<kDim, true>(cache, from, [&](int i) { return narrow_place(tile, row, i); })
            : copy_row<kDim * sizeof(T), false>(cache, from, [&](int i) { return tile.at(row, i); });
    }
    defer(pipe, p.fp8 ? kDim / 16 : 0);
  }

 private:
  /// An FP8 piece waits in one of the two that it will become, so no other thread is in the way. Which of them depends
  /// on the panel, against bank conflicts.
  WOOTZ_DEVICE static SharedAddress narrow_place(Tile tile, int row, int piece) {
    return tile.at(row, 2 * piece + piece / 4 % 2);
  }

  WOOTZ_DEVICE SharedAddress claim(const Pipe& pipe) {
    if (waiting_.address && !pipe.has_room()) finish<0>();
    return pipe.claim();
  }

  /// Leaves this tile's copies under way, and sees to the one before.
  WOOTZ_DEVICE void defer(Pipe& pipe, int narrow_pieces) {
    commit_copies();
    finish<1>();
    waiting_ = pipe.filled(), tile_ = {pipe.stage()}, narrow_pieces_ = narrow_pieces;
    pipe.advance();
  }

  template <int kLaterGroups>
  WOOTZ_DEVICE void finish() {
    if (!waiting_.address) return;
    await_copies<kLaterGroups>();
#pragma unroll 1
    for (int piece = lane_index() % kLinePieces; piece < narrow_pieces_; piece += kLinePieces) {
#pragma unroll 2
      for (int key = 0; key < kWarpKeys; key += kCopiedRows) {
        widen_in_place(narrow_place(tile_, warp_ * kWarpKeys + key + lane_index() / kLinePieces, piece), piece & 4);
      }
    }
    publish_shared();
    __syncwarp();
    if (lane_index() < p.pieces.draining_lanes) waiting_.arrive();
    waiting_ = {};
  }

  WOOTZ_DEVICE static void widen_in_place(SharedAddress at, bool second) {
    const uint4 codes = shared<uint4>(at);
    auto widened = [](uint32_t a, uint32_t b) {
      return uint4{widen_pair<T>(a, 0), widen_pair<T>(a, 1), widen_pair<T>(b, 0), widen_pair<T>(b, 1)};
    };
    shared<uint4>(at) = widened(second ? codes.z : codes.x, second ? codes.w : codes.y);
    shared<uint4>(at ^ kPieceBytes) = widened(second ? codes.x : codes.z, second ? codes.y : codes.w);
  }

  const FedParams<T>& p;
  const int warp_;

  // The tile whose copies by this warp's threads are under way.
  Barrier waiting_ = {};
  Tile tile_ = {};
  int narrow_pieces_ = 0;  ///< Of each row.
};

}  // namespace wootz
