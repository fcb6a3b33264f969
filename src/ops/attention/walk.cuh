// Which pieces a block takes. It follows from the lengths, on the device, so one captured graph serves any batch.
#pragma once

#include "device/reduce.cuh"
#include "device/widen.cuh"
#include "ops/attention/params.cuh"

namespace wootz {

struct Piece : Part {
  int request;
  int length;  ///< The request's keys.
  int shift;   ///< From a token to its position.
  Range keys;  ///< To be read.
  int steps;   ///< Over those, from a multiple of the step.
  float k_scale, v_scale;

  template <int kKeys>
  WOOTZ_DEVICE int first_key() const {
    return keys.begin & -kKeys;
  }

  /// Rows past the last count as the last.
  template <class Params>
  WOOTZ_DEVICE Range visible(const Params& p, int row) const {
    return p.batch.visible((first_row + min(row, rows - 1)) / p.schedule.group + shift, length);
  }

  template <class Params>
  WOOTZ_DEVICE Slot look_up(const Params& p, int key) const {
    return keys.contains(key) ? p.pages.slot(request, key) : Slot{};
  }
};

struct Head {
  int token, head;

  WOOTZ_DEVICE Head(const Part& part, const Divisor& group, int row)
      : token((part.first_row + row) / group), head(part.kv_head * group.value() + (part.first_row + row) % group) {}
};

/// By whole warps, one of which has thread 0. If kClaims, that is the only one, and it comes back to the queue for
/// more.
template <class T, bool kClaims>
class Walk {
 public:
  WOOTZ_DEVICE explicit Walk(const AttentionParams<T>& params) : p(params), s(params.schedule) {
    if (!s.pass.balanced) return;
    if (!s.sums) {
      const int64_t keys = lane_index() < s.requests ? p.batch.decoded_keys(lane_index()) : 0;
      own_sum_ = static_cast<int>(warp_scan(keys) >> s.unit_shift);
    }
    const int total = end_of(s.requests - 1);
    share_ = max((total + s.gangs.value() - 1) / s.gangs, s.team.least);
    request_ = gang() * share_ < total ? locate(gang() * share_) : s.requests;
    if (threadIdx.x == 0 && s.slots) s.parts[head_slot(gang())].count = s.parts[tail_slot(gang())].count = 0;
  }

  /// False if there are no more.
  WOOTZ_DEVICE bool next(Piece& piece) {
    if (!(s.pass.balanced ? next_of_share(piece) : next_in_queue(piece))) return false;
    piece.steps = piece.keys.size() > 0 ? steps_to(piece.keys.end - 1) - steps_to(piece.keys.begin) + 1 : 0;
    const float widened = p.fp8 ? kWidenedScale<T> : 1;
    piece.k_scale = p.k.scale[piece.kv_head] * widened, piece.v_scale = p.v.scale[piece.kv_head] * widened;
    if (threadIdx.x == 0 && piece.count > 1) s.parts[piece.slot(piece.index)] = piece;
    return true;
  }

 private:
  WOOTZ_DEVICE int steps_to(int key) const { return key >> (__ffs(s.team.keys) - 1); }

  /// In units or tiles. Lanes may ask about different requests.
  WOOTZ_DEVICE int end_of(int request) const {
    request = min(request, s.requests - 1);
    const int sum = s.sums ? static_cast<int>(clamp<int64_t>(s.sums[request] >> s.unit_shift, 0, kMaxPositions))
                           : __shfl_sync(~0U, own_sum_, request);
    return sum + (s.pass.balanced ? (request + 1) * s.team.overhead : 0);
  }

  WOOTZ_DEVICE int start_of(int request) const { return request ? end_of(request - 1) : 0; }

  /// The request that has this unit or tile.
  WOOTZ_DEVICE int locate(int position) const {
    int request = 0;
#pragma unroll 1
    for (int stride = s.first_stride; stride; stride /= kWarp) {
      request += stride * __popc(__ballot_sync(~0U, end_of(request + (lane_index() + 1) * stride - 1) <= position));
    }
    return request;
  }

  /// Makes the piece a whole tile. False if the request lacks that.
  WOOTZ_DEVICE bool take_tile(Piece& piece, int request, int tile) const {
    const Range queries = p.batch.tokens(request);
    const int rows = queries.size() * s.group.value();
    if (!s.pass.queries.contains(queries.size()) || tile * s.team.rows >= rows) return false;
    piece.request = request;
    piece.first_row = queries.begin * s.group.value() + tile * s.team.rows;
    piece.rows = min(rows - tile * s.team.rows, s.team.rows);
    piece.length = p.batch.keys(request);
    piece.shift = piece.length - queries.end;
    piece.keys = {piece.visible(p, 0).begin, piece.visible(p, piece.rows).end};
    piece.index = 0, piece.count = 1;
    return true;
  }

  /// Keeps the keys between two offsets from `origin`. The first and last parts keep what lies beyond them too.
  WOOTZ_DEVICE static void cut(Piece& piece, int origin, int64_t begin, int64_t end) {
    const Range all = piece.keys;
    auto key = [&](int64_t offset) { return static_cast<int>(clamp<int64_t>(origin + offset, all.begin, all.end)); };
    if (piece.index > 0) piece.keys.begin = key(begin);
    if (piece.index < piece.count - 1) piece.keys.end = key(end);
  }

  WOOTZ_DEVICE int gang() const { return blockIdx.x / s.gang_blocks; }
  WOOTZ_DEVICE int member() const { return blockIdx.x % s.gang_blocks; }
  WOOTZ_DEVICE int head_slot(int gang) const { return 2 * member() * s.gangs.value() + gang; }
  WOOTZ_DEVICE int tail_slot(int gang) const { return head_slot(gang) + s.gangs.value(); }

  WOOTZ_DEVICE bool next_of_share(Piece& piece) {
    const int begin = gang() * share_;
#pragma unroll 1
    for (; request_ < s.requests; ++request_, round_ = 0) {
      const int start = start_of(request_), end = end_of(request_);
      if (start >= begin + share_) break;
      // Tiles that the gang has no block for are left whole, to the gang that begins the request.
      if (end <= max(begin, start) || (round_ > 0 && start < begin)) continue;
      if (!take_tile(piece, request_, member() / s.kv_heads + round_ * s.gang_tiles)) continue;
      piece.kv_head = member() % s.kv_heads;
      if (round_++ == 0 && (start < begin || end > begin + share_)) {
        const int first = unsigned(start) / share_, last = min(unsigned(end - 1) / share_, s.gangs.value() - 1);
        piece.index = gang() - first, piece.count = last - first + 1;
        piece.first_slot = tail_slot(first), piece.second_slot = head_slot(first + 1);
        const int64_t units = begin - start - s.team.overhead;
        cut(piece, piece.keys.begin & -s.team.keys, units << s.unit_shift, (units + share_) << s.unit_shift);
      }
      return true;
    }
    return false;
  }

  WOOTZ_DEVICE bool next_in_queue(Piece& piece) {
    const unsigned tiles = min(int64_t{end_of(s.requests - 1)} * s.kv_heads.value(), int64_t{s.most_tiles});
    const unsigned splits = s.split_len ? s.most_splits : clamp<int>(s.team.blocks / max(tiles, 1), 1, s.most_splits);
    while (kClaims || round_ == 0) {
      unsigned ticket = blockIdx.x;
      if (round_++ > 0) ticket = gridDim.x + uniform(lane_index() == 0 ? atomicAdd(s.claimed, 1) : 0);
      if (ticket / splits >= tiles) break;
      if (!take_queued(piece, ticket / splits)) continue;

      const int origin = s.split_len ? 0 : piece.keys.begin & -s.team.keys;
      const unsigned keys = max(piece.keys.end - origin, 1);
      const int each = s.split_len ? s.split_len : max(steps_to((keys - 1) / splits) + 1, s.team.least) * s.team.keys;
      piece.index = ticket % splits, piece.count = min(ceil_div(keys, each), splits);
      piece.first_slot = ticket - piece.index, piece.second_slot = piece.first_slot + 1;
      cut(piece, origin, int64_t{piece.index} * each, int64_t{piece.index + 1} * each);
      if (piece.index < piece.count) return true;
    }
    return false;
  }

  /// A request's heads go in sections whose keys stay in L2, and in each the tiles with the most keys go first.
  WOOTZ_DEVICE bool take_queued(Piece& piece, unsigned place) const {
    const int request = locate(place / s.kv_heads), start = start_of(request);
    const unsigned tiles = end_of(request) - start, heads = s.kv_heads.value();
    const unsigned section = clamp<unsigned>(s.l2_keys / (p.batch.keys(request) + 1U), 1, heads);
    place -= start * heads;
    const unsigned first_head = place / (section * tiles) * section, own_heads = min(section, heads - first_head);
    place -= first_head * tiles;
    piece.kv_head = first_head + place % own_heads;
    return take_tile(piece, request, tiles - 1 - place / own_heads);
  }

  const AttentionParams<T>& p;
  const Schedule& s;
  int own_sum_ = 0, share_ = 0, request_ = 0;
  int round_ = 0;  ///< The pieces taken: of this request, or from the queue.
};

}  // namespace wootz
