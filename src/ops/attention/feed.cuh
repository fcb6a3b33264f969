// The warpgroup that brings 16-bit tiles to `wgmma`. Each warp has a quarter of every tile's rows.
//
// The copy engine takes keys that lie in whole runs of a page. The warp's own threads take the rest: queries, small
// pages, FP8, which they widen, and the ends of a range, where the engine would read unused slots.
#pragma once

#include "ops/attention/pipes.cuh"

namespace wootz {

template <class T, class Cached, int kKeys>
class Feed {
  static constexpr bool kFp8 = sizeof(Cached) == 1;
  static constexpr int kWarpKeys = kKeys / kFeedWarps;
  /// The pieces that a thread widens at once. They span whole periods of the swizzle.
  static constexpr int kWidened = std::max(kWarpKeys / 8, 8 / kCopiedRows);
  using Tile = RowTile<kKeys>;

 public:
  WOOTZ_DEVICE Feed(const FedParams<T>& params, int warp) : p(params), warp_(warp) {}

  /// Delivers all that has been put.
  WOOTZ_DEVICE void flush() { finish<0>(); }

  /// This lane's key in a step.
  WOOTZ_DEVICE PageTable::Entry look_up(const Piece& piece, int step) const {
    return piece.look_up(p.pages,
                         piece.first_key<kKeys>() + step * kKeys + warp_ * kWarpKeys + lane_index() % kWarpKeys);
  }

  template <int kRows, int kDim, class Pipe>
  WOOTZ_DEVICE void put_queries(Pipe& pipe, const Piece& piece) {
    constexpr int kCount = kRows / kFeedWarps;
    copy_rows<kCount, 2 * kDim, RowTile<kRows>::kPanelBytes>(
        p.q, p.index_of(p.q, piece, warp_ * kCount + lane_index() % kCount), 0,
        RowTile<kRows>{claim(pipe)}.copy_target(warp_ * kCount));
    defer(pipe, 0);
  }

  template <int kDim, class Pipe>
  WOOTZ_DEVICE void put_cached(Pipe& pipe, const Rows& cache, const TensorMap& map, int kv_head,
                               PageTable::Entry entry) {
    const Slot slot = p.pages.slot(entry);
    const Eviction eviction = p.schedule.reads_once ? Eviction::first : Eviction::normal;
    const Tile tile{claim(pipe)};
    if (!kFp8 && p.maps.box_keys && __all_sync(~0U, slot.page >= 0)) {
      if (elect()) pipe.filled().expect(kWarpKeys * kDim * sizeof(T));
#pragma unroll 1
      for (int key = 0; key < kWarpKeys; key += p.maps.box_keys) {
        const int page = __shfl_sync(~0U, slot.page, key), offset = __shfl_sync(~0U, slot.offset, key);
        if (!elect()) continue;
#pragma unroll
        for (int byte = 0; byte < kDim * sizeof(T); byte += kLineBytes) {
          map.copy(tile.at(warp_ * kWarpKeys + key & -8, byte / kPieceBytes), {byte, offset, kv_head, page},
                   pipe.filled(), eviction);
        }
      }
      return pipe.deliver();
    }

    const uint32_t index = p.index_of(cache, slot, kv_head);
    kFp8 ? copy_rows<kWarpKeys, kDim, 2 * Tile::kPanelBytes, true>(cache, index, 0, narrow_place(tile), eviction)
         : copy_rows<kWarpKeys, 2 * kDim, Tile::kPanelBytes>(cache, index, 0, tile.copy_target(warp_ * kWarpKeys),
                                                             eviction);
    defer(pipe, kFp8 ? kDim / 16 : 0);
  }

 private:
  /// An FP8 piece waits in one of the two that it will become, so no other thread is in the way. Which of them depends
  /// on the panel, against bank conflicts.
  WOOTZ_DEVICE static bool in_second() { return copied_piece() >= kLinePieces / 2; }
  WOOTZ_DEVICE SharedAddress narrow_place(Tile tile) const {
    return tile.copy_target(warp_ * kWarpKeys, 2 * copied_piece() + in_second());
  }

  template <class Pipe>
  WOOTZ_DEVICE SharedAddress claim(const Pipe& pipe) {
    if (waiting_.address && !pipe.has_room()) finish<0>();
    return pipe.claim();
  }

  /// Leaves this tile's copies under way, and sees to the one before.
  template <class Pipe>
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
    SharedAddress line = narrow_place(tile_);
#pragma unroll 1
    for (int piece = 0; kFp8 && piece < narrow_pieces_; piece += kLinePieces, line += 2 * Tile::kPanelBytes) {
      if (piece + copied_piece() >= narrow_pieces_) continue;
#pragma unroll 1
      for (int first = 0; first < kWarpKeys; first += kWidened * kCopiedRows) widen_in_place(line + first * kLineBytes);
    }
    publish_shared();
    arrive_as_warp(waiting_, p.all_lanes);
    waiting_ = {};
  }

  WOOTZ_DEVICE static void widen_in_place(SharedAddress first) {
    auto widened = [](uint32_t a, uint32_t b) {
      return uint4{widen_pair<T>(a, 0), widen_pair<T>(a, 1), widen_pair<T>(b, 0), widen_pair<T>(b, 1)};
    };
    uint4 loaded[kWidened];
#pragma unroll
    for (int i = 0; i < kWidened; ++i) loaded[i] = shared<uint4>(rows_below(first, i * kCopiedRows));
#pragma unroll
    for (int i = 0; i < kWidened; ++i) {
      const SharedAddress at = rows_below(first, i * kCopiedRows);
      const uint4 codes = loaded[i];
      shared<uint4>(at) = widened(in_second() ? codes.z : codes.x, in_second() ? codes.w : codes.y);
      shared<uint4>(at ^ kPieceBytes) = widened(in_second() ? codes.x : codes.z, in_second() ? codes.y : codes.w);
    }
  }

  const FedParams<T>& p;
  const int warp_;

  // The tile whose copies by this warp's threads are under way.
  Barrier waiting_ = {};
  Tile tile_ = {};
  int narrow_pieces_ = 0;  ///< Of each row.
};

}  // namespace wootz
