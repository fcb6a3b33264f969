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

  // As for `Walk`.
  WOOTZ_DEVICE static bool begin(Piece&) { return false; }
  WOOTZ_DEVICE static bool is_ending() { return !kClaims; }
  WOOTZ_DEVICE static int slots() { return 1; }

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

/// A block's runs of a decoding tile. A request's further tiles fall whole to the blocks that have the first runs.
class Deal {
 public:
  WOOTZ_DEVICE Deal(const Schedule& schedule, const Batch& batch)
      : s(schedule), batch_(batch), index_(blockIdx.x / s.tiles), tile_(blockIdx.x % s.tiles) {}

  WOOTZ_DEVICE bool begin(Piece& piece) {
    request_ = batch_.request(tile_ / s.gang_blocks);
    store_if(threadIdx.x == 0 && index_ == 0 && s.partials.slots, &s.parts[tile_].count, 0);
    return next(piece);
  }

  WOOTZ_DEVICE bool next(Piece& piece) {
    if (ending_) return false;
    const int member = tile_ % s.gang_blocks;
    piece.request = tile_ / s.gang_blocks, piece.kv_head = member % s.kv_heads;
    const Range queries = request_.queries;
    piece.length = request_.length;
    piece.take_rows(s.group, queries, member / s.kv_heads + round_ * s.gang_tiles, s.team.rows);
    const Range top = piece.visible(batch_, s.group, 0), bottom = piece.visible(batch_, s.group, piece.rows);
    take_runs(piece, {top.begin, bottom.end}, /*helped=*/round_++ == 0);
    piece.unmasked = {bottom.begin, top.end};

    const bool found = s.pass.queries.contains(queries.size()) && piece.rows > 0 && slots_ > 0;
    ending_ = uniform(!found || index_ > 0 || queries.size() * s.group.value() <= round_ * s.gang_tiles * s.team.rows);
    return uniform(found);
  }

  WOOTZ_DEVICE bool is_ending() const { return ending_; }

  /// That the piece fills, from its own on.
  WOOTZ_DEVICE int slots() const { return slots_; }

  WOOTZ_DEVICE void describe(const Piece& piece) const {
    if (threadIdx.x == 0 && index_ == 0 && piece.count > 1) s.parts[tile_] = piece;
  }

 private:
  WOOTZ_DEVICE void take_runs(Piece& piece, Range keys, bool helped) {
    const Runs& runs = s.runs;
    const int end = runs.of(max(keys.end - 1, keys.begin)) + 1;
    auto run_at = [&](int from, float share) {
      return runs.of(from + static_cast<int>(static_cast<float>(max(keys.end - from, 0)) * share));
    };
    const int least = helped ? max(runs.of(keys.begin) + 1, end + 1 - s.most_splits) : end;
    const int first = min(max(run_at(keys.begin, s.first_share), least), end);
    // By keys, but where there are as many helpers as runs, one each.
    auto end_of = [&](int block) {
      const int by_keys = run_at(runs.first_key(first), __fdividef(block, s.helpers.value()));
      return min(max(first + block * (end - first) / s.helpers, by_keys), end);
    };
    const Range own{index_ ? end_of(index_ - 1) : first - 1, end_of(index_)};
    piece.first_slot = tile_ * s.most_splits, piece.index = own.begin + 1 - first, piece.count = end + 1 - first;
    piece.keys = {index_ ? runs.first_key(own.begin) : keys.begin, min(runs.first_key(own.end), keys.end)};
    slots_ = own.size();
  }

  const Schedule& s;
  const Batch& batch_;
  int index_, tile_, round_ = 0, slots_ = 1;
  bool ending_ = false;
  Batch::Request request_;
};

/// A share or a queue, as the pass has it. It is for whole warps, one of which has thread 0.
template <bool kClaims, class Portion = Share>
class Walk {
 public:
  WOOTZ_DEVICE explicit Walk(const PassParams& p)
      : balanced_(p.schedule.pass.balanced), share_(p.schedule, p.batch), queue_(p) {}

  /// Comes first, and may already find a piece.
  WOOTZ_DEVICE bool begin(Piece& piece) { return balanced_ && share_.begin(piece); }

  WOOTZ_DEVICE bool next(Piece& piece) { return balanced_ ? share_.next(piece) : queue_.next(piece); }

  WOOTZ_DEVICE bool is_ending() const { return balanced_ ? share_.is_ending() : queue_.is_ending(); }

  WOOTZ_DEVICE int slots() const {
    if constexpr (std::is_same_v<Portion, Deal>) return uniform(share_.slots());
    return 1;
  }

  WOOTZ_DEVICE void describe(Piece& piece) const {
    queue_.describe(piece);
    if (balanced_) share_.describe(piece);
  }

 private:
  const bool balanced_;
  Portion share_;
  Queue<kClaims> queue_;
};

}  // namespace wootz
