// What the host decides about dividing an attention among blocks. It knows shapes only; the lengths are on the device.
#pragma once

#include <vector>

#include "ops/attention/piece.h"
#include "ops/attention/runs.h"

namespace wootz {

inline constexpr int64_t kMaxRequests = int64_t{1} << 24;

/// The fewest rows of a tile.
inline constexpr int kLeastRows = 16;

/// The most that any kernel has on an SM, of blocks and of rows in their tiles.
inline constexpr int kSmBlocks = 8;
inline int sm_rows(const Attention& a) { return a.q_rope ? 64 : 128; }

/// A launch, for some of a batch's requests.
struct Pass {
  /// Whether the requests' keys are laid end to end and cut into equal shares, which suits decoding. A share is for a
  /// gang, with a block for each KV head and tile, so what lies together in memory is read together. Otherwise tiles
  /// are queued, and split only if there are too few.
  bool balanced;
  Range queries;  ///< It takes the requests that have so many.
  int rows;       ///< The most that such a request should have for a KV head. More are slower.
};

/// One or two, the queue first.
std::vector<Pass> passes_of(const Attention& a);

/// What a kernel's blocks are like.
struct Team {
  int rows;        ///< Of a tile.
  int keys;        ///< Of a step: a power of two.
  int blocks;      ///< That the card holds at once.
  int overhead;    ///< What beginning a request costs, in steps.
  int split_cost;  ///< What a second piece in a share costs, with its merging.
  int least;       ///< The fewest steps that are worth a piece.
  int cluster = 1;
  bool interleaves;  ///< As for `store_rows`.
  Order order = Order::free;
};

/// The slots. A row of one is normalised, and padded to a multiple of 16 columns.
struct Partials {
  float* log_sums;  ///< In base 2.
  float* totals;    ///< Of the weights, in runs. Rows are then not normalised.
  float* values;
  int slots, slot_rows, row_fours;  ///< There are under 2^32 fours in all.

  WOOTZ_INLINE float* log_sum(uint32_t slot, uint32_t row) const { return log_sums + (row * slots + slot); }
  WOOTZ_INLINE float* total(uint32_t slot, uint32_t row) const { return totals + (row * slots + slot); }

  WOOTZ_INLINE float* four(uint32_t slot, uint32_t row, uint32_t i) const {
    return values + uint64_t{(slot * slot_rows + row) * row_fours + i} * 4;
  }
};

/// Of all the shares together, so that they can be counted in 32 bits.
inline constexpr int64_t kMaxUnits = int64_t{1} << 29;

struct Schedule {
  Pass pass;
  Team team;
  int requests;  ///< With the spare ones, if they may have tokens.
  Divisor group, kv_heads;
  int64_t blocks;  ///< Enough for each to take one share, or one piece from the queue.

  /// A plan if balanced, or else running sums of the requests' tiles. If null, a warp can add them up itself.
  const int64_t* sums;

  // If balanced.
  Divisor gangs, gang_blocks;
  int gang_tiles;
  bool reads_once;   ///< Whether L2 may drop keys first.
  int unit_shift;    ///< Shares are measured in units of 2^so many keys: steps, unless that would overflow.
  int first_stride;  ///< Of a search among the sums, which goes 32 ways at a time.
  // If requests are cut alike, each has so many gangs, or each gang so many requests.
  Divisor request_gangs, gang_requests;

  // If not.
  Piece* queue;
  int* claimed;
  int most_tiles, most_splits;
  int l2_keys;  ///< Those of one head that stay in L2.

  // In runs, a decoding tile has up to `most_splits` slots. Its first block blends a share of the keys into one. Any
  // helpers divide the rest, and fill a slot for each run.
  Runs runs;
  Divisor tiles, helpers;
  float first_share;

  Partials partials;
  /// One for each slot: if balanced, two for each block; in runs, one for each tile. Those with a count under 2 are
  /// unused.
  Part* parts;

  int64_t workspace_bytes;
};

Schedule schedule_of(const Attention& a, const Pass& pass, const Team& team);

/// For results on their way to FP8.
inline int64_t unquantized_bytes(const Attention& a) {
  return a.out_scale ? a.tokens() * a.heads() * a.value_dim() * size_of(a.q.dtype) : 0;
}

/// Enough for any pass of any kernel, and then those.
int64_t workspace_bytes(const Attention& a, const DeviceInfo& device);

/// Whether kernels must be given running sums by one that goes before them.
inline bool needs_sums(const Attention& a, const Schedule& s) { return s.sums && s.sums != a.plan.data; }

}  // namespace wootz
