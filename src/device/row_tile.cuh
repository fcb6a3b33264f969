// A matrix in shared memory, made of panels that have a `swizzled` line of each row. Both `ldmatrix` and `wgmma` read
// that, by rows or by columns.
#pragma once

#include "device/shared.cuh"

namespace wootz {

inline constexpr int kLineBytes = 128, kLineVectors = kLineBytes / kVectorBytes;

/// The rows that a warp copies at once, with a lane for each vector of a line.
inline constexpr int kCopiedRows = kWarp / kLineVectors;

WOOTZ_DEVICE int copied_row() { return lane_index() / kLineVectors; }
WOOTZ_DEVICE int copied_vector() { return lane_index() % kLineVectors; }

template <int kRows>
struct RowTile {
  static constexpr int kPanelBytes = kRows * kLineBytes;
  SharedAddress address;

  static constexpr int bytes(int row_bytes) { return ceil_div(row_bytes, kLineBytes) * kPanelBytes; }

  /// Where the i-th sixteen of 16-bit columns begins, for `wgmma`.
  static constexpr int depth(int i) { return i / 4 * kPanelBytes + i % 4 * 32; }

  WOOTZ_DEVICE SharedAddress at(int row, unsigned vector) const {
    return address + vector / kLineVectors * kPanelBytes + swizzled(row, vector % kLineVectors);
  }

  /// The same as `at(row, vector + vectors)`, if those have no bits in common. A tile begins at a multiple of a line.
  WOOTZ_DEVICE static SharedAddress beside(SharedAddress vector, unsigned vectors) {
    return (vector ^ vectors % kLineVectors * kVectorBytes) + vectors / kLineVectors * kPanelBytes;
  }

  /// Where a lane copies its first vector of the rows from `first` on. It is no sum, for `copy_or_zero`'s sake.
  WOOTZ_DEVICE SharedAddress copy_target(int first, unsigned vector = copied_vector()) const {
    const int row = first + copied_row();
    return (address + vector / kLineVectors * kPanelBytes + row * kLineBytes) ^
           (vector ^ row) % kLineVectors * kVectorBytes;
  }
};

/// The same vector of a later row. Its number and `rows` have no bits in common.
WOOTZ_DEVICE SharedAddress rows_below(SharedAddress vector, int rows) {
  return (vector ^ rows % 8 * kVectorBytes) + rows * kLineBytes;
}

}  // namespace wootz
