// Rows in shared memory, and their copying by threads. A tile is made of panels, which have a `swizzled` line of each
// row. Both `ldmatrix` and `wgmma` read that, by rows or by columns.
#pragma once

#include "device/copy.cuh"
#include "ops/attention/rows.h"

namespace wootz {

inline constexpr int kLineBytes = 128, kLinePieces = kLineBytes / kPieceBytes;

/// The rows that a warp copies at once, with a lane for each piece of a line.
inline constexpr int kCopiedRows = kWarp / kLinePieces;

WOOTZ_DEVICE int copied_row() { return lane_index() / kLinePieces; }
WOOTZ_DEVICE int copied_piece() { return lane_index() % kLinePieces; }

template <int kRows>
struct RowTile {
  static constexpr int kPanelBytes = kRows * kLineBytes;
  SharedAddress address;

  static constexpr int bytes(int row_bytes) { return ceil_div(row_bytes, kLineBytes) * kPanelBytes; }

  /// Where the i-th sixteen of 16-bit columns begins, for `wgmma`.
  static constexpr int depth(int i) { return i / 4 * kPanelBytes + i % 4 * 32; }

  WOOTZ_DEVICE SharedAddress at(int row, unsigned piece) const {
    return address + piece / kLinePieces * kPanelBytes + swizzled(row, piece % kLinePieces);
  }

  /// The same as `at(row, piece + pieces)`, if those have no bits in common. A tile begins at a multiple of a line.
  WOOTZ_DEVICE static SharedAddress beside(SharedAddress piece, unsigned pieces) {
    return (piece ^ pieces % kLinePieces * kPieceBytes) + pieces / kLinePieces * kPanelBytes;
  }

  /// Where a lane copies its first piece of the rows from `first` on. It is no sum, for `copy_or_zero`'s sake.
  WOOTZ_DEVICE SharedAddress copy_target(int first, unsigned piece = copied_piece()) const {
    const int row = first + copied_row();
    return (address + piece / kLinePieces * kPanelBytes + row * kLineBytes) ^ (piece ^ row) % kLinePieces * kPieceBytes;
  }
};

/// The same piece of a later row. Its number and `rows` have no bits in common.
WOOTZ_DEVICE SharedAddress rows_below(SharedAddress piece, int rows) {
  return (piece ^ rows % 8 * kPieceBytes) + rows * kLineBytes;
}

/// A warp starts to copy kCount rows, padded with zeros to kBytes. Lanes from `first_lane` on have their indices, and
/// kNone gives zeros, so unused slots are never read. A lane's first piece goes `to`, and its next kApart further.
template <int kCount, int kBytes, int kApart, bool kMayBeHalves = false>
WOOTZ_DEVICE void copy_rows(const Rows& rows, uint32_t own_index, int first_lane, SharedAddress to,
                            Eviction eviction = Eviction::normal) {
  const int own = copied_piece() * kPieceBytes;
  auto index_of = [&](int row) { return __shfl_sync(~0U, own_index, first_lane + row + copied_row()); };
  auto copy_row = [&]<int kSize>(int row, uint32_t index) {
    const char* from = rows.at(index, own);
#pragma unroll
    for (int line = 0; line * kLineBytes < kBytes; ++line) {
      if ((line + 1) * kLineBytes > kBytes && line * kLineBytes + own >= kBytes) break;
#pragma unroll
      for (int i = 0; i < kPieceBytes; i += kSize) {
        const int byte = line * kLineBytes + i;
        copy_or_zero<kSize>(rows_below(to, row) + line * kApart + i, from + byte,
                            index != Rows::kNone && byte < rows.bytes - own, eviction);
      }
    }
  };

  if (kMayBeHalves && rows.halves) {
#pragma unroll 1
    for (int row = 0; row < kCount; row += kCopiedRows) copy_row.template operator()<8>(row, index_of(row));
    return;
  }
  uint32_t indices[kCount / kCopiedRows];
#pragma unroll
  for (int i = 0; i < kCount / kCopiedRows; ++i) indices[i] = index_of(i * kCopiedRows);
#pragma unroll
  for (int i = 0; i < kCount / kCopiedRows; ++i) copy_row.template operator()<kPieceBytes>(i * kCopiedRows, indices[i]);
}

}  // namespace wootz
