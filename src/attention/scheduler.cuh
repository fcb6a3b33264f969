// Which work tiles a block takes. It follows from the lengths, on the device, so one captured graph serves any batch.
#pragma once

#include "attention/params.cuh"
#include "attention/schedule.h"
#include "device/copy.cuh"
#include "device/cta.cuh"
#include "device/reduce.cuh"

namespace wootz {

// A CTA group's share of a balanced pass. All of this is latency. So it branches little, and only on what the compiler
// knows that all lanes agree on, and what the first loads do not need waits for `describe`.

class BalancedScheduler {
 public:
  WOOTZ_DEVICE BalancedScheduler(unsigned block, const Schedule& schedule, const Batch& batch)
      : s(schedule),
        batch_(batch),
        block_(block),
        cta_group_(block / s.group_ctas),
        member_(block % s.group_ctas),
        guess_(min(cta_group_ / s.request_groups, batch.count())) {
    pin(cta_group_), pin(member_), pin(guess_);  // Before the PDL wait.
  }

  /// Finds the share. Returns its first work tile too, if that is where it would be in a batch of equal requests.
  WOOTZ_DEVICE bool begin(WorkTile& work) {
    const int count = batch_.count();
    const int64_t planned_most = s.prefix_sums ? s.prefix_sums[count] : 0,
                  planned_total = s.prefix_sums ? s.prefix_sums[count - 1] : 0;
    const Request own = batch_.request(s.prefix_sums ? guess_ : min(lane_index(), count));
    own_sum_ = units(batch_.decoded_keys(own.queries.size(), own.length));
    const int longest = __reduce_max_sync(~0U, s.prefix_sums ? planned(planned_most + s.config.keys - 1) : own_sum_);
    const int all = __reduce_add_sync(~0U, own_sum_), total = s.prefix_sums ? uniform(planned(planned_total)) : all;
    auto of_guess = [&](int value) { return __shfl_sync(~0U, value, guess_); };
    const Request guessed{{of_guess(own.queries.begin), of_guess(own.queries.end)}, of_guess(own.length)};
    for (int i = 0; i < 2; ++i) store_if(threadIdx.x == 0 && s.partials.slots, &s.splits[2 * block_ + i].count, 0);
    size_ = max((total + count * s.config.overhead + s.cta_groups.value() - 1) / s.cta_groups, s.config.least);

    // A share that ends one request and begins another pays twice, so about equal requests are cut alike.
    const int each = max((longest + s.request_groups.value() - 1) / s.request_groups, s.config.least);
    if (each + s.config.overhead > (size_ + s.config.split_cost) / s.group_requests) return search(), false;
    size_ = each * s.group_requests.value(), pitch_ = each * s.request_groups.value();
    request_ = min(cta_group_ * s.group_requests.value() / s.request_groups, count);

    const int start = -(cta_group_ % s.request_groups) * each;
    span_ = {start, start + even_units(guessed)};
    take(work, guess_, guessed, 0);
    if (!agree((s.group_requests.value() == 1) & (guess_ < count) & (span_.end > 0) & takes(guessed, work)))
      return false;
    const bool more = guessed.queries.size() * s.group.value() > s.pass.rows || (is_last_group() && s.requests > count);
    round_ = 1, request_ = more ? request_ : s.requests;
    return true;
  }

  WOOTZ_DEVICE bool next(WorkTile& work) {
#pragma unroll 1
    for (; agree(request_ < s.requests); ++request_, round_ = 0) {
      const Request request = batch_.request(request_);
      const Range span = span_of(request);
      if (agree(span.begin >= size_)) break;
      // Tiles that the CTA group has no block for are left whole, to the CTA group that begins the request.
      span_ = round_ == 0 ? span : Range{0, 1};
      take(work, request_, request, pitch_ ? 0 : s.config.overhead);
      const bool own = round_ == 0 ? span.end > max(span.begin, 0) : span.begin >= 0;
      if (agree(own & takes(request, work))) return ++round_;
    }
    return false;
  }

  /// Whether the last work tile that was found is surely the share's last.
  WOOTZ_DEVICE bool is_ending() const { return request_ >= s.requests || span_.end >= size_; }

  /// A request's slots begin at twice the number of its first CTA group, which leaves room for all.
  WOOTZ_DEVICE void describe(WorkTile& work) const {
    work.index = ceil_div(static_cast<unsigned>(max(-span_.begin, 0)), size_);
    work.count = work.index + min(ceil_div(static_cast<unsigned>(span_.end), size_), s.cta_groups.value() - cta_group_);
    work.first_slot = 2 * (member_ * s.cta_groups.value() + cta_group_ - work.index);
    if (threadIdx.x == 0 && work.count > 1) s.splits[2 * block_ + (span_.begin > 0)] = work;
  }

 private:
  using Request = Batch::Request;

  WOOTZ_DEVICE static bool agree(bool condition) { return __any_sync(~0U, condition); }

  WOOTZ_DEVICE bool is_last_group() const { return cta_group_ == s.cta_groups.value() - 1; }

  WOOTZ_DEVICE void search() {
    if (!s.prefix_sums) own_sum_ = warp_scan(own_sum_);
#pragma unroll 1
    for (int stride = s.first_stride; stride; stride /= kWarp) {
      request_ +=
          stride * __popc(__ballot_sync(~0U, end_of(request_ + (lane_index() + 1) * stride - 1) <= cta_group_ * size_));
    }
    request_ = min(request_, batch_.count());
  }

  /// The request's keys begin `overhead` into `span_`. Its first and last work tiles keep what lies beyond that.
  WOOTZ_DEVICE void take(WorkTile& work, int index, Request request, int overhead) const {
    const int length = work.length = request.length;
    work.request = index, work.kv_head = member_ % s.kv_heads;
    work.take_rows(s.group, request.queries, member_ / s.kv_heads + round_ * s.group_tiles, s.config.rows);
    const Range top = batch_.visible(length - request.queries.size(), length);
    auto key_at = [&](int unit) {
      const int offset = bounded(unit - span_.begin - overhead, units(length)) << s.unit_shift;
      return min(max((top.begin & -s.config.keys) + offset, top.begin), length);
    };
    work.keys = {key_at(0), span_.end > size_ ? key_at(size_) : length};
    work.unmasked = {batch_.visible(length - 1, length).begin, top.end};
  }

  WOOTZ_DEVICE bool takes(Request request, const WorkTile& work) const {
    return s.pass.queries.contains(request.queries.size()) & (work.rows > 0);
  }

  WOOTZ_DEVICE int even_units(Request request) const {
    return min(max(units(batch_.decoded_keys(request.queries.size(), request.length)), 1), pitch_);
  }

  WOOTZ_DEVICE int units(int keys) const { return (keys + s.config.keys - 1) >> s.unit_shift; }

  WOOTZ_DEVICE int planned(int64_t keys) const {
    return static_cast<int>(min(static_cast<uint64_t>(keys) >> s.unit_shift, uint64_t{kMaxUnits}));
  }

  /// Lanes may ask about different requests.
  WOOTZ_DEVICE int end_of(int request) const {
    request = bounded(request, batch_.count() - 1);
    return (s.prefix_sums ? planned(s.prefix_sums[request]) : __shfl_sync(~0U, own_sum_, request)) +
           (request + 1) * s.config.overhead;
  }

  /// Where the present request lies, from the beginning of the share. The tokens of none fall to the last CTA group.
  WOOTZ_DEVICE Range span_of(Request request) const {
    Range span = {request_ * pitch_, request_ * pitch_ + even_units(request)};
    if (!pitch_) span = {end_of(request_ - 1) * (request_ > 0), end_of(request_)};
    if (request_ >= batch_.count()) span.begin = (s.cta_groups.value() - 1) * size_, span.end = span.begin + 1;
    return {span.begin - cta_group_ * size_, span.end - cta_group_ * size_};
  }

  const Schedule& s;
  const Batch& batch_;
  const unsigned block_;
  int cta_group_, member_;
  int guess_;        ///< The request, if all were equal.
  int own_sum_ = 0;  ///< Of the lane's request and those before, if there is no plan.
  int size_ = 0;     ///< In units, like the following.
  int pitch_ = 0;    ///< From a request to the next, if they are cut alike.
  Range span_ = {};  ///< Of the last work tile's request.
  int request_ = 0, round_ = 0;
};

/// If kClaims, one warp of a block comes back for more.
template <bool kClaims>
class QueueScheduler {
 public:
  template <class Cta>
  WOOTZ_DEVICE QueueScheduler(Cta cta, const PassParams& params)
      : p(params), s(params.schedule), block_(cta.index()), blocks_(cta.count()) {}

  // As for `PassScheduler`.
  WOOTZ_DEVICE static bool begin(WorkTile&) { return false; }
  WOOTZ_DEVICE static bool is_ending() { return !kClaims; }
  WOOTZ_DEVICE static int slots() { return 1; }

  /// False if there are no more.
  WOOTZ_DEVICE bool next(WorkTile& work) {
#pragma unroll 1
    while (kClaims || !begun_) {
      const unsigned ticket = begun_ ? blocks_ + uniform(lane_index() == 0 ? atomicAdd(s.claimed, 1) : 0) : block_;
      begun_ = true;
      if (ticket >= s.blocks) break;
      work = s.queue[ticket];
      if (uniform(work.count) == 0) break;
      if (uniform(work.index < work.count)) return true;
    }
    return false;
  }

  /// Adds what only the results need.
  WOOTZ_DEVICE void describe(WorkTile& work) const {
    work.k_scale = p.k_scale[work.kv_head], work.v_scale = p.v_scale[work.kv_head];
  }

 private:
  const PassParams& p;
  const Schedule& s;
  const unsigned block_, blocks_;
  bool begun_ = false;
};

/// A block's fixed splits of a decoding tile. A request's further tiles fall whole to the blocks that have the first
/// splits.
class FixedScheduler {
 public:
  WOOTZ_DEVICE FixedScheduler(unsigned block, const Schedule& schedule, const Batch& batch)
      : s(schedule), batch_(batch), index_(block / s.tiles), tile_(block % s.tiles) {}

  WOOTZ_DEVICE bool begin(WorkTile& work) {
    request_ = batch_.request(tile_ / s.group_ctas);
    store_if(threadIdx.x == 0 && index_ == 0 && s.partials.slots, &s.splits[tile_].count, 0);
    return next(work);
  }

  WOOTZ_DEVICE bool next(WorkTile& work) {
    if (ending_) return false;
    const int member = tile_ % s.group_ctas;
    work.request = tile_ / s.group_ctas, work.kv_head = member % s.kv_heads;
    const Range queries = request_.queries;
    work.length = request_.length;
    work.take_rows(s.group, queries, member / s.kv_heads + round_ * s.group_tiles, s.config.rows);
    const Range top = work.visible(batch_, s.group, 0), bottom = work.visible(batch_, s.group, work.rows);
    take_splits(work, {top.begin, bottom.end}, /*helped=*/round_++ == 0);
    work.unmasked = {bottom.begin, top.end};

    const bool found = s.pass.queries.contains(queries.size()) && work.rows > 0 && slots_ > 0;
    ending_ =
        uniform(!found || index_ > 0 || queries.size() * s.group.value() <= round_ * s.group_tiles * s.config.rows);
    return uniform(found);
  }

  WOOTZ_DEVICE bool is_ending() const { return ending_; }

  /// That the work tile fills, from its own on.
  WOOTZ_DEVICE int slots() const { return slots_; }

  WOOTZ_DEVICE void describe(const WorkTile& work) const {
    if (threadIdx.x == 0 && index_ == 0 && work.count > 1) s.splits[tile_] = work;
  }

 private:
  WOOTZ_DEVICE void take_splits(WorkTile& work, Range keys, bool helped) {
    const FixedSplits& fixed_splits = s.fixed_splits;
    const int end = fixed_splits.of(max(keys.end - 1, keys.begin)) + 1;
    auto split_at = [&](int from, float share) {
      return fixed_splits.of(from + static_cast<int>(static_cast<float>(max(keys.end - from, 0)) * share));
    };
    const int least = helped ? max(fixed_splits.of(keys.begin) + 1, end + 1 - s.most_splits) : end;
    const int first = min(max(split_at(keys.begin, s.first_share), least), end);
    // By keys, but where there are as many helpers as splits, one each.
    auto end_of = [&](int block) {
      const int by_keys = split_at(fixed_splits.first_key(first), __fdividef(block, s.helpers.value()));
      return min(max(first + block * (end - first) / s.helpers, by_keys), end);
    };
    const Range own{index_ ? end_of(index_ - 1) : first - 1, end_of(index_)};
    work.first_slot = tile_ * s.most_splits, work.index = own.begin + 1 - first, work.count = end + 1 - first;
    work.keys = {index_ ? fixed_splits.first_key(own.begin) : keys.begin,
                 min(fixed_splits.first_key(own.end), keys.end)};
    slots_ = own.size();
  }

  const Schedule& s;
  const Batch& batch_;
  int index_, tile_, round_ = 0, slots_ = 1;
  bool ending_ = false;
  Batch::Request request_;
};

/// A share or a queue, as the pass has it. It is for whole warps, one of which has thread 0.
template <bool kClaims, class Decoding = BalancedScheduler>
class PassScheduler {
 public:
  template <class Cta>
  WOOTZ_DEVICE PassScheduler(Cta cta, const PassParams& p)
      : balanced_(p.schedule.pass.balanced), decoding_(cta.index(), p.schedule, p.batch), queue_(cta, p) {}

  /// Comes first, and may already find a work tile.
  WOOTZ_DEVICE bool begin(WorkTile& work) { return balanced_ && decoding_.begin(work); }

  WOOTZ_DEVICE bool next(WorkTile& work) { return balanced_ ? decoding_.next(work) : queue_.next(work); }

  WOOTZ_DEVICE bool is_ending() const { return balanced_ ? decoding_.is_ending() : queue_.is_ending(); }

  WOOTZ_DEVICE int slots() const {
    if constexpr (std::is_same_v<Decoding, FixedScheduler>) return uniform(decoding_.slots());
    return 1;
  }

  WOOTZ_DEVICE void describe(WorkTile& work) const {
    queue_.describe(work);
    if (balanced_) decoding_.describe(work);
  }

 private:
  const bool balanced_;
  Decoding decoding_;
  QueueScheduler<kClaims> queue_;
};

}  // namespace wootz
