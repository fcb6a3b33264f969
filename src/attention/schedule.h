// What the host decides about dividing an attention among blocks. It knows shapes only; the lengths are on the device.
#pragma once

#include <bit>
#include <vector>

#include "attention/problem.h"
#include "core/divisor.h"

namespace wootz {

// A work tile is what a block does in one go: a tile of rows, with a range of keys.
//
// The query heads of a KV head are the rows of one matrix, so that keys are read once for all of them. Row r is head
// r % group of token r / group.

/// Where a tile has several work tiles, each leaves its result in a slot of the workspace for the combine.
struct alignas(16) KvSplit {
  int index, count;  ///< Among the tile's work tiles.
  int first_slot;
  int request, kv_head, first_row, rows;
  int length;  ///< The request's keys.

  WOOTZ_INLINE int slot() const { return first_slot + index; }
};

struct Head {
  int token, head;

  WOOTZ_INLINE Head(const KvSplit& split, const Divisor& group, int row)
      : token((split.first_row + row) / group), head(split.kv_head * group.value() + (split.first_row + row) % group) {}
};

struct WorkTile : KvSplit {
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

// The batch-invariant order of summation.
//
// Keys lie in fixed splits, whose ends depend on nothing but their positions. Each has a softmax of its own, and their
// results are combined one by one. A split that a row does not see changes nothing. So a row has the same bits
// whichever tile it is in, and whether one block combines its splits or a later kernel does.

enum class Order { free, fixed };

/// A fixed split's softmax takes so many keys at a time.
inline constexpr int kFixedStepKeys = 32;

class FixedSplits {
 public:
  /// Without a `length`, the first 32 have kSplitKeys, and each next 16 twice as many as those before.
  FixedSplits() : FixedSplits(0) {}
  explicit FixedSplits(int64_t length) : unit_(length ? length : kSplitKeys), grows_(length == 0) {}

  WOOTZ_INLINE int of(int key) const {
    const unsigned units = key / unit_;
    const int shift = grows_ ? static_cast<int>(std::bit_width(units / (2 * kAlike))) : 0;
    return shift * kAlike + static_cast<int>(units >> shift);
  }

  WOOTZ_INLINE int first_key(int split) const {
    const int shift = grows_ ? std::max(split / kAlike - 1, 0) : 0;
    return ((split - shift * kAlike) << shift) * unit_.value();
  }

 private:
  static constexpr int kAlike = 16;

  Divisor unit_;
  bool grows_;
};

inline constexpr int64_t kMaxRequests = int64_t{1} << 24;

/// The fewest rows of a tile.
inline constexpr int kLeastRows = 16;

/// The most that any kernel has on an SM, of blocks and of rows in their tiles.
inline constexpr int kSmBlocks = 8;
inline int sm_rows(const Attention& a) { return a.q_rope ? 64 : 128; }

/// A launch, for some of a batch's requests.
struct Pass {
  /// Whether the requests' keys are laid end to end and cut into equal shares, which suits decoding. A share is for a
  /// CTA group, with a block for each KV head and tile, so what lies together in memory is read together. Otherwise
  /// tiles are queued, and split only if there are too few.
  bool balanced;
  Range queries;  ///< It takes the requests that have so many.
  int rows;       ///< The most that such a request should have for a KV head. More are slower.
};

/// One or two, the queue first.
std::vector<Pass> passes_of(const Attention& a);

/// What a kernel's blocks are like.
struct KernelConfig {
  int rows;        ///< Of a tile.
  int keys;        ///< Of a step: a power of two.
  int blocks;      ///< That the card holds at once.
  int overhead;    ///< What beginning a request costs, in steps.
  int split_cost;  ///< What a second work tile in a share costs, with its combining.
  int least;       ///< The fewest steps that are worth a work tile.
  int cluster = 1;
  bool interleaves;  ///< As for `store_rows`.
  Order order = Order::free;
};

/// The slots. A row of one is normalised, and padded to a multiple of 16 columns.
struct Partials {
  float* lses;      ///< In base 2.
  float* row_sums;  ///< With fixed splits. Rows are then not normalised.
  float* values;
  int slots, slot_rows, row_fours;  ///< There are under 2^32 fours in all.

  WOOTZ_INLINE float* lse(uint32_t slot, uint32_t row) const { return lses + (row * slots + slot); }
  WOOTZ_INLINE float* row_sum(uint32_t slot, uint32_t row) const { return row_sums + (row * slots + slot); }

  WOOTZ_INLINE float* four(uint32_t slot, uint32_t row, uint32_t i) const {
    return values + uint64_t{(slot * slot_rows + row) * row_fours + i} * 4;
  }
};

/// Of all the shares together, so that they can be counted in 32 bits.
inline constexpr int64_t kMaxUnits = int64_t{1} << 29;

struct Schedule {
  Pass pass;
  KernelConfig config;
  int requests;  ///< With the spare ones, if they may have tokens.
  Divisor group, kv_heads;
  int64_t blocks;  ///< Enough for each to take one share, or one work tile from the queue.

  /// A plan if balanced, or else prefix sums of the requests' tiles. If null, a warp can add them up itself.
  const int64_t* prefix_sums;

  // If balanced.
  Divisor cta_groups, group_ctas;
  int group_tiles;
  bool reads_once;   ///< Whether L2 may drop keys first.
  int unit_shift;    ///< Shares are measured in units of 2^so many keys: steps, unless that would overflow.
  int first_stride;  ///< Of a search among the prefix sums, which goes 32 ways at a time.
  // If requests are cut alike, each has so many CTA groups, or each CTA group so many requests.
  Divisor request_groups, group_requests;

  // If not.
  WorkTile* queue;
  int* claimed;
  int most_tiles, most_splits;
  int l2_keys;  ///< Those of one head that stay in L2.

  // With fixed splits, a decoding tile has up to `most_splits` slots. Its first block combines a share of the keys into
  // one. Any helpers divide the rest, and fill a slot for each split.
  FixedSplits fixed_splits;
  Divisor tiles, helpers;
  float first_share;

  Partials partials;
  /// One for each slot: if balanced, two for each block; with fixed splits, one for each tile. Those with a count under
  /// 2 are unused.
  KvSplit* splits;

  int64_t workspace_bytes;
};

Schedule schedule_of(const Attention& a, const Pass& pass, const KernelConfig& config);

/// For results on their way to FP8.
inline int64_t unquantized_bytes(const Attention& a) {
  return a.out_scale ? a.tokens() * a.heads() * a.value_dim() * size_of(a.q.dtype) : 0;
}

/// Enough for any pass of any kernel, and then those.
int64_t workspace_bytes(const Attention& a, const DeviceInfo& device);

/// Whether kernels must be given prefix sums by one that goes before them.
inline bool needs_prefix_sums(const Attention& a, const Schedule& s) {
  return s.prefix_sums && s.prefix_sums != a.plan.data;
}

}  // namespace wootz
