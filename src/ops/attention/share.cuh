// A gang's share of a balanced pass. All of this is latency. So it branches little, and only on what the compiler knows
// that all lanes agree on, and what the first loads do not need waits for `describe`.
#pragma once

#include "device/copy.cuh"
#include "device/reduce.cuh"
#include "ops/attention/passes.h"

namespace wootz {

class Share {
 public:
  WOOTZ_DEVICE Share(const Schedule& schedule, const Batch& batch)
      : s(schedule),
        batch_(batch),
        gang_(blockIdx.x / s.gang_blocks),
        member_(blockIdx.x % s.gang_blocks),
        guess_(min(gang_ / s.request_gangs, batch.count())) {
    pin(gang_), pin(member_), pin(guess_);  // Before the dependency wait.
  }

  /// Finds the share. Returns its first piece too, if that is where it would be in a batch of equal requests.
  WOOTZ_DEVICE bool begin(Piece& piece) {
    const int count = batch_.count();
    const int64_t planned_most = s.sums ? s.sums[count] : 0, planned_total = s.sums ? s.sums[count - 1] : 0;
    const Request own = batch_.request(s.sums ? guess_ : min(lane_index(), count));
    own_sum_ = units(batch_.decoded_keys(own.queries.size(), own.length));
    const int longest = __reduce_max_sync(~0U, s.sums ? planned(planned_most + s.team.keys - 1) : own_sum_);
    const int all = __reduce_add_sync(~0U, own_sum_), total = s.sums ? uniform(planned(planned_total)) : all;
    auto of_guess = [&](int value) { return __shfl_sync(~0U, value, guess_); };
    const Request guessed{{of_guess(own.queries.begin), of_guess(own.queries.end)}, of_guess(own.length)};
    for (int i = 0; i < 2; ++i) store_if(threadIdx.x == 0 && s.partials.slots, &s.parts[2 * blockIdx.x + i].count, 0);
    size_ = max((total + count * s.team.overhead + s.gangs.value() - 1) / s.gangs, s.team.least);

    // A share that ends one request and begins another pays twice, so about equal requests are cut alike.
    const int each = max((longest + s.request_gangs.value() - 1) / s.request_gangs, s.team.least);
    if (each + s.team.overhead > (size_ + s.team.split_cost) / s.gang_requests) return search(), false;
    size_ = each * s.gang_requests.value(), pitch_ = each * s.request_gangs.value();
    request_ = min(gang_ * s.gang_requests.value() / s.request_gangs, count);

    const int start = -(gang_ % s.request_gangs) * each;
    span_ = {start, start + even_units(guessed)};
    take(piece, guess_, guessed, 0);
    if (!agree((s.gang_requests.value() == 1) & (guess_ < count) & (span_.end > 0) & takes(guessed, piece)))
      return false;
    const bool more = guessed.queries.size() * s.group.value() > s.pass.rows || (is_last_gang() && s.requests > count);
    round_ = 1, request_ = more ? request_ : s.requests;
    return true;
  }

  WOOTZ_DEVICE bool next(Piece& piece) {
#pragma unroll 1
    for (; agree(request_ < s.requests); ++request_, round_ = 0) {
      const Request request = batch_.request(request_);
      const Range span = span_of(request);
      if (agree(span.begin >= size_)) break;
      // Tiles that the gang has no block for are left whole, to the gang that begins the request.
      span_ = round_ == 0 ? span : Range{0, 1};
      take(piece, request_, request, pitch_ ? 0 : s.team.overhead);
      const bool own = round_ == 0 ? span.end > max(span.begin, 0) : span.begin >= 0;
      if (agree(own & takes(request, piece))) return ++round_;
    }
    return false;
  }

  /// Whether the last piece that was found is surely the share's last.
  WOOTZ_DEVICE bool is_ending() const { return request_ >= s.requests || span_.end >= size_; }

  /// A request's slots begin at twice the number of its first gang, which leaves room for all.
  WOOTZ_DEVICE void describe(Piece& piece) const {
    piece.index = ceil_div(static_cast<unsigned>(max(-span_.begin, 0)), size_);
    piece.count = piece.index + min(ceil_div(static_cast<unsigned>(span_.end), size_), s.gangs.value() - gang_);
    piece.first_slot = 2 * (member_ * s.gangs.value() + gang_ - piece.index);
    if (threadIdx.x == 0 && piece.count > 1) s.parts[2 * blockIdx.x + (span_.begin > 0)] = piece;
  }

 private:
  using Request = Batch::Request;

  WOOTZ_DEVICE static bool agree(bool condition) { return __any_sync(~0U, condition); }

  WOOTZ_DEVICE bool is_last_gang() const { return gang_ == s.gangs.value() - 1; }

  WOOTZ_DEVICE void search() {
    if (!s.sums) own_sum_ = warp_scan(own_sum_);
#pragma unroll 1
    for (int stride = s.first_stride; stride; stride /= kWarp) {
      request_ +=
          stride * __popc(__ballot_sync(~0U, end_of(request_ + (lane_index() + 1) * stride - 1) <= gang_ * size_));
    }
    request_ = min(request_, batch_.count());
  }

  /// The request's keys begin `overhead` into `span_`. Its first and last pieces keep what lies beyond that.
  WOOTZ_DEVICE void take(Piece& piece, int index, Request request, int overhead) const {
    const int length = piece.length = request.length;
    piece.request = index, piece.kv_head = member_ % s.kv_heads;
    piece.take_rows(s.group, request.queries, member_ / s.kv_heads + round_ * s.gang_tiles, s.team.rows);
    const Range top = batch_.visible(length - request.queries.size(), length);
    auto key_at = [&](int unit) {
      const int offset = bounded(unit - span_.begin - overhead, units(length)) << s.unit_shift;
      return min(max((top.begin & -s.team.keys) + offset, top.begin), length);
    };
    piece.keys = {key_at(0), span_.end > size_ ? key_at(size_) : length};
    piece.unmasked = {batch_.visible(length - 1, length).begin, top.end};
  }

  WOOTZ_DEVICE bool takes(Request request, const Piece& piece) const {
    return s.pass.queries.contains(request.queries.size()) & (piece.rows > 0);
  }

  WOOTZ_DEVICE int even_units(Request request) const {
    return min(max(units(batch_.decoded_keys(request.queries.size(), request.length)), 1), pitch_);
  }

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
  WOOTZ_DEVICE Range span_of(Request request) const {
    Range span = {request_ * pitch_, request_ * pitch_ + even_units(request)};
    if (!pitch_) span = {end_of(request_ - 1) * (request_ > 0), end_of(request_)};
    if (request_ >= batch_.count()) span.begin = (s.gangs.value() - 1) * size_, span.end = span.begin + 1;
    return {span.begin - gang_ * size_, span.end - gang_ * size_};
  }

  const Schedule& s;
  const Batch& batch_;
  int gang_, member_;
  int guess_;        ///< The request, if all were equal.
  int own_sum_ = 0;  ///< Of the lane's request and those before, if there is no plan.
  int size_ = 0;     ///< In units, like the following.
  int pitch_ = 0;    ///< From a request to the next, if they are cut alike.
  Range span_ = {};  ///< Of the last piece's request.
  int request_ = 0, round_ = 0;
};

}  // namespace wootz
