// What the host decides about dividing an attention among blocks. It knows shapes only; walk.cuh has the lengths.
//
// The query heads of a KV head are rows of one matrix, so that keys are read once for all of them. A tile of those rows
// and a range of keys is a piece. Where a tile has several pieces, each leaves its part in a slot of the workspace.
#pragma once

#include <vector>

#include "ops/attention/problem.h"

namespace wootz {

inline constexpr int64_t kMaxRequests = int64_t{1} << 24;

/// What a fixed split length is a multiple of.
inline constexpr int kSplitKeys = 64;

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
  int rows;      ///< Of a tile.
  int keys;      ///< Of a step: a power of two.
  int blocks;    ///< That the card holds.
  int overhead;  ///< What beginning a request costs, in steps.
  int least;     ///< The fewest steps that are worth a piece.
};

/// What the merge is told about a slot.
struct alignas(16) Part {
  int index, count;              ///< Among the tile's pieces. A slot that is not used has a count of 0.
  int first_slot, second_slot;   ///< Later ones follow the second.
  int kv_head, first_row, rows;  ///< Row r is head r % group of token r / group.

  WOOTZ_INLINE int slot(int i) const { return i == 0 ? first_slot : second_slot + i - 1; }
};

struct Schedule {
  Pass pass;
  Team team;
  int requests;  ///< With that of the spare tokens, if there may be any.
  Divisor group, kv_heads;

  /// Running sums over the requests: of keys if balanced, or else of tiles. If null, a warp can add them up itself.
  const int64_t* sums;
  int first_stride;  ///< Of a search among them, which goes 32 ways at a time.

  // If balanced.
  Divisor gangs, gang_blocks;
  int gang_tiles;
  int unit_shift;  ///< Shares are measured in units of 2^so many keys: steps, unless that would overflow.

  // If not.
  int most_tiles, most_splits, split_len;
  int l2_keys;  ///< Those of one head that stay in L2.
  int* claimed;

  Part* parts;
  float* log_sums;  ///< [slots][slot_rows], in base 2.
  float* partials;  ///< [slots][slot_rows][value_dim]
  int slots, slot_rows;

  int64_t blocks;  ///< Enough for each to take one share, or one piece from the queue.
};

Schedule schedule_of(const Attention& a, const Pass& pass, const Team& team);

/// Enough for any pass of any kernel.
int64_t workspace_bytes(const Attention& a, const DeviceInfo& device);

/// Whether kernels must be given running sums by one that goes before them.
inline bool needs_sums(const Attention& a, const Schedule& s) { return s.sums && s.sums != a.plan.data; }

}  // namespace wootz
