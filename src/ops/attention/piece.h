// What a block does in one go: a tile of rows, with a range of keys.
//
// The query heads of a KV head are the rows of one matrix, so that keys are read once for all of them. Row r is head
// r % group of token r / group.
#pragma once

#include "ops/attention/problem.h"

namespace wootz {

/// Where a tile has several pieces, each leaves its part in a slot of the workspace. This is what the merge is told.
struct alignas(16) Part {
  int index, count;  ///< Among the tile's pieces.
  int first_slot;
  int request, kv_head, first_row, rows;
  int length;  ///< The request's keys.

  WOOTZ_INLINE int slot() const { return first_slot + index; }
};

struct Head {
  int token, head;

  WOOTZ_INLINE Head(const Part& part, const Divisor& group, int row)
      : token((part.first_row + row) / group), head(part.kv_head * group.value() + (part.first_row + row) % group) {}
};

struct Piece : Part {
  int shift;       ///< From a token to its position.
  Range keys;      ///< To be read.
  Range unmasked;  ///< Keys that all the rows see.
  float k_scale, v_scale;

  /// Steps begin at multiples of their kKeys.
  template <int kKeys>
  WOOTZ_INLINE int first_key() const {
    return keys.begin & -kKeys;
  }

  template <int kKeys>
  WOOTZ_INLINE int steps() const {
    return keys.size() > 0 ? ceil_div(static_cast<unsigned>(keys.end - first_key<kKeys>()), kKeys) : 0;
  }

  /// Rows past the last count as the last.
  WOOTZ_INLINE Range visible(const Batch& batch, const Divisor& group, int row) const {
    return batch.visible((first_row + std::min(row, rows - 1)) / group + shift, length);
  }

  WOOTZ_INLINE PageTable::Entry look_up(const PageTable& pages, int key) const {
    return pages.look_up(request, key, keys.contains(key));
  }

  /// Takes the rows of a tile of the request, which has these `queries`. There may be none.
  WOOTZ_INLINE void take_rows(const Divisor& group, Range queries, int tile, int tile_rows) {
    first_row = queries.begin * group.value() + tile * tile_rows;
    rows = std::min(queries.end * group.value() - first_row, tile_rows);
    shift = length - queries.end;
  }
};

}  // namespace wootz
