// Which pieces a block takes. It follows from the lengths, on the device, so one captured graph serves any batch.
#pragma once

#include "device/reduce.cuh"
#include "ops/attention/params.cuh"

namespace wootz {

/// A gang's share of a balanced pass. All of this is latency, so what the first loads do not need waits for `describe`.
class Share {
 public:
  WOOTZ_DEVICE Share(const Schedule& schedule, const Batch& batch) : s(schedule), batch_(batch) {}

  WOOTZ_DEVICE void find() {
    int longest, total;
    if (s.sums) {
      longest = units(s.sums[batch_.count()] + s.team.keys - 1), total = units(s.sums[batch_.count() - 1]);
    } else {
      own_sum_ = lane_index() < batch_.count() ? (batch_.decoded_keys(lane_index()) + s.team.keys - 1) >> s.unit_shift : 0;
      longest = __reduce_max_sync(~0U, own_sum_), total = __reduce_add_sync(~0U, own_sum_);
    }
    total += batch_.count() * s.team.overhead;
    size_ = max((total + s.gangs.value() - 1) / s.gangs, s.team.least);

    // A share that ends one request and begins another pays twice, so about equal requests are cut alike.
    const int each = max((longest + s.request_gangs.value() - 1) / s.request_gangs, s.team.least);
    if (int64_t{each + s.team.overhead} * s.gang_requests <= size_ + s.team.split_cost) {
      size_ = each * s.gang_requests, pitch_ = each * s.request_gangs.value();
      request_ = gang() * s.gang_requests / s.request_gangs;
      return;
    }
    if (!s.sums) own_sum_ = warp_scan(own_sum_);
#pragma unroll 1
    for (int stride = s.first_stride; stride; stride /= kWarp) {
      request_ += stride * __popc(__ballot_sync(~0U, end_of(request_ + (lane_index() + 1) * stride - 1) <= begin()));
    }
  }

  WOOTZ_DEVICE bool next(Piece& piece) {
#pragma unroll 1
    for (;; ++request_, round_ = 0) {
      Range span = span_of(request_);
      if (request_ >= batch_.count() || span.begin >= begin() + size_) {
        // The tokens of no request fall to the last gang.
        if (gang() < s.gangs.value() - 1 || s.requests == batch_.count() || request_ == kDone) return false;
        request_ = batch_.count(), span = {begin(), begin() + 1};
      }
      const Range queries = batch_.tokens(piece.request = request_);
      const int tile = member() / s.kv_heads + round_ * s.gang_tiles;
      // Tiles that the gang has no block for are left whole, to the gang that begins the request.
      if (s.pass.queries.contains(queries.size()) && span.end > max(begin(), span.begin) &&
          (round_ == 0 || span.begin >= begin()) && piece.take_tile(batch_, s.group, queries, tile, s.team.rows)) {
        piece.kv_head = member() % s.kv_heads;
        span_ = round_++ == 0 ? span : Range{begin(), begin() + 1};
        const int64_t offset = begin() - span_.begin - (pitch_ ? 0 : s.team.overhead);
        const int origin = piece.keys.begin & -s.team.keys;
        piece.keys = {span_.begin < begin() ? piece.key_at(origin, offset << s.unit_shift) : piece.keys.begin,
                      span_.end > begin() + size_ ? piece.key_at(origin, (offset + size_) << s.unit_shift) : piece.keys.end};
        return true;
      }
      if (request_ == batch_.count()) request_ = kDone - 1;
    }
  }

  /// A request's slots begin at twice the number of its first gang, which leaves room for all.
  WOOTZ_DEVICE void describe(Piece& piece) const {
    piece.index = 0, piece.count = 1;
    if (span_.begin >= begin() && span_.end <= begin() + size_) return;
    const int first = static_cast<unsigned>(span_.begin) / size_;
    const int last = min(static_cast<unsigned>(span_.end - 1) / size_, s.gangs.value() - 1);
    piece.index = gang() - first, piece.count = last - first + 1;
    piece.first_slot = 2 * (member() * s.gangs.value() + first);
    if (threadIdx.x == 0 && piece.count > 1) s.parts[2 * blockIdx.x + (piece.index == 0)] = piece;
  }

 private:
  static constexpr int kDone = 2 * kMaxRequests;

  WOOTZ_DEVICE int gang() const { return blockIdx.x / s.gang_blocks; }
  WOOTZ_DEVICE int member() const { return blockIdx.x % s.gang_blocks; }
  WOOTZ_DEVICE int begin() const { return gang() * size_; }

  WOOTZ_DEVICE int units(int64_t keys) const {
    return static_cast<int>(min(static_cast<uint64_t>(keys) >> s.unit_shift, uint64_t{kMaxUnits}));
  }

  /// Lanes may ask about different requests.
  WOOTZ_DEVICE int end_of(int request) const {
    request = min(request, batch_.count() - 1);
    return (s.sums ? units(s.sums[request]) : __shfl_sync(~0U, own_sum_, request)) + (request + 1) * s.team.overhead;
  }

  /// Where a request lies among the shares.
  WOOTZ_DEVICE Range span_of(int request) const {
    if (request >= batch_.count()) return {};
    if (!pitch_) return {request ? end_of(request - 1) : 0, end_of(request)};
    const int own = (batch_.decoded_keys(request) + s.team.keys - 1) >> s.unit_shift;
    return {request * pitch_, request * pitch_ + clamp(own, 1, pitch_)};
  }

  const Schedule& s;
  const Batch& batch_;
  int own_sum_ = 0;  ///< Of the lane's request and those before, if there is no plan.
  int size_ = 0;     ///< In units, like the following.
  int pitch_ = 0;    ///< From a request to the next, if they are cut alike.
  Range span_ = {};  ///< Of the last piece's request.
  int request_ = 0, round_ = 0;
};

/// By whole warps, one of which has thread 0. If kClaims, that is the only one, and it comes back to a queue for more.
template <bool kClaims>
class Walk {
 public:
  WOOTZ_DEVICE explicit Walk(const PassParams& params) : p(params), s(params.schedule), share_(s, p.batch) {
    if (!s.pass.balanced) return;
    share_.find();
    if (threadIdx.x == 0 && s.slots) s.parts[2 * blockIdx.x].count = s.parts[2 * blockIdx.x + 1].count = 0;
  }

  /// False if there are no more.
  WOOTZ_DEVICE bool next(Piece& piece) {
    if (s.pass.balanced) return share_.next(piece);
#pragma unroll 1
    while (kClaims || !begun_) {
      const unsigned ticket = begun_ ? gridDim.x + uniform(lane_index() == 0 ? atomicAdd(s.claimed, 1) : 0) : blockIdx.x;
      begun_ = true;
      if (ticket >= s.blocks) break;
      piece = s.queue[ticket];
      if (piece.count == 0) break;
      if (piece.index < piece.count) return true;
    }
    return false;
  }

  /// Adds what the results need.
  WOOTZ_DEVICE void describe(Piece& piece) const {
    piece.k_scale = p.k_scale[piece.kv_head], piece.v_scale = p.v_scale[piece.kv_head];
    if (s.pass.balanced) share_.describe(piece);
  }

 private:
  const PassParams& p;
  const Schedule& s;
  Share share_;
  bool begun_ = false;
};

}  // namespace wootz
