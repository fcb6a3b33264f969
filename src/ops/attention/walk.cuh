// Which pieces a block takes. It follows from the lengths, on the device, so one captured graph serves any batch.
#pragma once

#include "device/copy.cuh"
#include "device/reduce.cuh"
#include "ops/attention/params.cuh"

namespace wootz {

/// A gang's share of a balanced pass. All of this is latency. So it branches little, and only on what the compiler knows
/// that all lanes agree on, and what the first loads do not need waits for `describe`.
class Share {
 public:
  WOOTZ_DEVICE Share(const Schedule& schedule, const Batch& batch)
      : s(schedule), batch_(batch), gang_(blockIdx.x / s.gang_blocks), member_(blockIdx.x % s.gang_blocks) {}

  WOOTZ_DEVICE void find() {
    Part* own_parts = s.parts + 2 * blockIdx.x;
    for (int i = 0; i < 2; ++i) store_if(threadIdx.x == 0 && s.slots, &own_parts[i].count, 0);
    const int count = batch_.count();
    int longest, total;
    if (s.sums) {
      longest = uniform(planned(s.sums[count] + s.team.keys - 1)), total = uniform(planned(s.sums[count - 1]));
    } else {
      own_sum_ = units(batch_.decoded_keys(min(lane_index(), count)));
      longest = __reduce_max_sync(~0U, own_sum_), total = __reduce_add_sync(~0U, own_sum_);
    }
    size_ = max((total + count * s.team.overhead + s.gangs.value() - 1) / s.gangs, s.team.least);

    // A share that ends one request and begins another pays twice, so about equal requests are cut alike.
    const int each = max((longest + s.request_gangs.value() - 1) / s.request_gangs, s.team.least);
    if (each + s.team.overhead <= (size_ + s.team.split_cost) / s.gang_requests) {
      size_ = each * s.gang_requests.value(), pitch_ = each * s.request_gangs.value();
      request_ = gang_ * s.gang_requests.value() / s.request_gangs;
    } else {
      if (!s.sums) own_sum_ = warp_scan(own_sum_);
#pragma unroll 1
      for (int stride = s.first_stride; stride; stride /= kWarp) {
        request_ += stride * __popc(__ballot_sync(~0U, end_of(request_ + (lane_index() + 1) * stride - 1) <= begin()));
      }
    }
    request_ = min(request_, count);
  }

  WOOTZ_DEVICE bool next(Piece& piece) {
#pragma unroll 1
    for (; request_ < s.requests; ++request_, round_ = 0) {
      const Range queries = batch_.tokens(request_);
      piece.request = request_, piece.length = batch_.keys(request_), piece.kv_head = member_ % s.kv_heads;
      piece.take_rows(s.group, queries, member_ / s.kv_heads + round_ * s.gang_tiles, s.team.rows);
      const Range span = span_of(batch_.decoded_keys(queries.size(), piece.length));

      // Tiles that the gang has no block for are left whole, to the gang that begins the request.
      span_ = round_ == 0 ? span : Range{0, 1};
      const Range all = {batch_.visible(piece.length - queries.size(), piece.length).begin, piece.length};
      auto key_at = [&](int unit) {
        const int from_origin = bounded(unit - span.begin - (pitch_ ? 0 : s.team.overhead), units(all.end));
        return min(max((all.begin & -s.team.keys) + (from_origin << s.unit_shift), all.begin), all.end);
      };
      piece.keys = {span_.begin < 0 ? key_at(0) : all.begin, span_.end > size_ ? key_at(size_) : all.end};

      if (__any_sync(~0U, span.begin >= size_)) break;
      const bool own = round_ == 0 ? span.end > max(span.begin, 0) : span.begin >= 0;
      if (__any_sync(~0U, own & s.pass.queries.contains(queries.size()) & (piece.rows > 0))) return ++round_;
    }
    return false;
  }

  /// A request's slots begin at twice the number of its first gang, which leaves room for all.
  WOOTZ_DEVICE void describe(Piece& piece) const {
    piece.index = ceil_div(static_cast<unsigned>(max(-span_.begin, 0)), size_);
    piece.count = piece.index + min(ceil_div(static_cast<unsigned>(span_.end), size_), s.gangs.value() - gang_);
    piece.first_slot = 2 * (member_ * s.gangs.value() + gang_ - piece.index);
    if (threadIdx.x == 0 && piece.count > 1) s.parts[2 * blockIdx.x + (piece.index == 0)] = piece;
  }

 private:
  WOOTZ_DEVICE int begin() const { return gang_ * size_; }

  WOOTZ_DEVICE int units(int keys) const { return (keys + s.team.keys - 1) >> s.unit_shift; }

  WOOTZ_DEVICE int planned(int64_t keys) const {
    return static_cast<int>(min(static_cast<uint64_t>(keys) >> s.unit_shift, uint64_t{kMaxUnits}));
  }

  /// Lanes may ask about different requests.
  WOOTZ_DEVICE int end_of(int request) const {
    request = bounded(request, batch_.count() - 1);
    return (s.sums ? planned(s.sums[request]) : __shfl_sync(~0U, own_sum_, request)) + (request + 1) * s.team.overhead;
  }

  /// Where the present request lies, from the beginning of the share. The tokens of none fall to the last gang.
  WOOTZ_DEVICE Range span_of(int keys) const {
    Range span = {request_ * pitch_, request_ * pitch_ + min(max(units(keys), 1), pitch_)};
    if (!pitch_) span = {end_of(request_ - 1) * (request_ > 0), end_of(request_)};
    if (request_ == batch_.count()) span.begin = (s.gangs.value() - 1) * size_, span.end = span.begin + 1;
    return {span.begin - begin(), span.end - begin()};
  }

  const Schedule& s;
  const Batch& batch_;
  const int gang_, member_;
  int own_sum_ = 0;  ///< Of the lane's request and those before, if there is no plan.
  int size_ = 0;     ///< In units, like the following.
  int pitch_ = 0;    ///< From a request to the next, if they are cut alike.
  Range span_ = {};  ///< Of the last piece's request.
  int request_ = 0, round_ = 0;
};

/// If kClaims, one warp of a block comes back for more.
template <bool kClaims>
class Queue {
 public:
  WOOTZ_DEVICE explicit Queue(const PassParams& params) : p(params), s(params.schedule) {}

  /// False if there are no more.
  WOOTZ_DEVICE bool next(Piece& piece) {
#pragma unroll 1
    while (kClaims || !begun_) {
      const unsigned ticket = begun_ ? gridDim.x + uniform(lane_index() == 0 ? atomicAdd(s.claimed, 1) : 0) : blockIdx.x;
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

/// Either of those. It is for whole warps, one of which has thread 0.
template <bool kClaims>
class Walk {
 public:
  WOOTZ_DEVICE explicit Walk(const PassParams& p) : balanced_(p.schedule.pass.balanced), share_(p.schedule, p.batch), queue_(p) {
    if (balanced_) share_.find();
  }

  WOOTZ_DEVICE bool next(Piece& piece) { return balanced_ ? share_.next(piece) : queue_.next(piece); }

  WOOTZ_DEVICE void describe(Piece& piece) const {
    queue_.describe(piece);
    if (balanced_) share_.describe(piece);
  }

 private:
  const bool balanced_;
  Share share_;
  Queue<kClaims> queue_;
};

}  // namespace wootz
