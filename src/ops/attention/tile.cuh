// Rows in shared memory, and their copying by threads. A tile is made of panels, which have a `swizzled` line of each
// row. Both `ldmatrix` and `wgmma` read that, by rows or by columns.
#pragma once

#include "device/copy.cuh"
#include "ops/attention/params.cuh"

namespace wootz {

inline constexpr int kLineBytes = 128, kLinePieces = kLineBytes / kPieceBytes;

/// The rows that a warp copies at once.
inline constexpr int kCopiedRows = kWarp / kLinePieces;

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
};

/// The pointer that `lane` holds.
WOOTZ_DEVICE const char* pointer_of(int lane, const char* pointer) {
  return reinterpret_cast<const char*>(__shfl_sync(~0U, reinterpret_cast<uintptr_t>(pointer), lane));
}

/// Eight lanes start to copy a cached row, padded with zeros to kBytes, with piece i going to `place(i)`. A null row is
/// all zeros, so unused slots are never read.
template <int kBytes, bool kMayBeHalves, class Place>
WOOTZ_DEVICE void copy_row(const CacheView& cache, const char* row, Place place) {
  const int own = lane_index() % kLinePieces, bytes = row ? cache.row_bytes - own * kPieceBytes : 0;
  row += own * kPieceBytes;
  auto each_line = [&](auto copy) {
#pragma unroll
    for (int byte = 0; byte < kBytes; byte += kLineBytes) {
      if (byte + kLineBytes <= kBytes || byte + own * kPieceBytes < kBytes) copy(place(byte / kPieceBytes + own), byte);
    }
  };
  if (kMayBeHalves && cache.halves) {
    each_line([&](SharedAddress to, int byte) {
      for (int i = 0; i < kPieceBytes; i += 8) copy_or_zero<8>(to + i, row + byte + i, byte + i < bytes);
    });
  } else {
    each_line([&](SharedAddress to, int byte) { copy_or_zero<kPieceBytes>(to, row + byte, byte < bytes); });
  }
}

}  // namespace wootz
