// Merges the parts of split tiles. It is bound by the latency of L2, so all of a tile's slots share its work: one with
// many parts then has many warps, and each thread has about one round of loads.

#include "device/pdl.cuh"

#include "ops/attention/results.cuh"

namespace wootz {
namespace {

constexpr int kWarps = 4, kSmMerges = 8;
constexpr int kLoads = 8;  ///< Of a round.

template <class Out>
struct MergeParams {
  const Part* parts;
  Partials partials;
  Out out;
  View<float> lse;
  Divisor group, owner_warps;
  Divisor row_fours, row_spans[2];  ///< Of 16 fours, and of 32.
  int owners, owned;                ///< Who has parts, and how many each.
  bool in_order;                    ///< Whether a four is neighbours, or two pairs that lie 8 apart.
};

/// kFours fours of columns of one row, over the parts so far.
template <int kFours>
class Blend {
  static constexpr int kParts = kLoads / kFours;

 public:
  /// Adds every `stride`-th part from `first`. The fours lie 8 apart.
  template <class Out>
  WOOTZ_DEVICE Blend(const MergeParams<Out>& p, const Part& part, int row, int four, int first, int stride)
      : out_scale_(p.out.load_scale()) {
    const Partials& slots = p.partials;
#pragma unroll 1
    for (; first < part.count; first += kParts * stride) {
      float log_sums[kParts], most = -INFINITY;
      float4 loaded[kParts][kFours];
      // What does not exist is read as the last that does, and then has no weight or is not stored.
      auto slot = [&](int i) { return part.first_slot + min(first + i * stride, part.count - 1); };
#pragma unroll
      for (int i = 0; i < kParts; ++i) {
        for (int j = 0; j < kFours; ++j) {
          loaded[i][j] = *reinterpret_cast<const float4*>(
              slots.four(slot(i), row, j ? min(four + 8 * j, slots.row_fours - 1) : four));
        }
      }
#pragma unroll
      for (int i = 0; i < kParts; ++i) log_sums[i] = *slots.log_sum(slot(i), row);
      for (int i = 1; i < kParts; ++i) log_sums[i] = first + i * stride < part.count ? log_sums[i] : -INFINITY;
      for (const float one : log_sums) most = fmaxf(most, one);
      const float shift = raise(most);
#pragma unroll
      for (int i = 0; i < kParts; ++i) {
        const float weight = fast_exp2(log_sums[i] - shift);
        total_ += weight;
        for (int j = 0; j < kFours; ++j) {
          float* sum = sums_ + 4 * j;
          const float4 x = loaded[i][j];
          sum[0] += weight * x.x, sum[1] += weight * x.y, sum[2] += weight * x.z, sum[3] += weight * x.w;
        }
      }
    }
  }

  /// With the lanes that are multiples of `apart` away.
  WOOTZ_DEVICE void join(int apart) {
    float most = largest_;
#pragma unroll
    for (int i = kWarp / 2; i > 0 && i >= apart; i /= 2) most = fmaxf(most, __shfl_xor_sync(~0U, most, i));
    raise(most);
#pragma unroll
    for (int i = kWarp / 2; i > 0 && i >= apart; i /= 2) {
      total_ += __shfl_xor_sync(~0U, total_, i);
      for (float& sum : sums_) sum += __shfl_xor_sync(~0U, sum, i);
    }
  }

  template <class Out>
  WOOTZ_DEVICE void store(const MergeParams<Out>& p, Head at, int four, bool wanted = true) const {
    p.out.store(at, four, p.in_order, sums_, total_ == 0 ? 0 : __fdividef(1, total_), out_scale_, wanted);
    if (p.lse && wanted && four == 0) p.lse.row(at.head)[at.token] = (largest_ + __log2f(total_)) * kLn2;
  }

 private:
  /// Returns what to subtract from log-sums.
  WOOTZ_DEVICE float raise(float to) {
    const float shrink = to > largest_ ? fast_exp2(largest_ - to) : 1;
    largest_ = fmaxf(largest_, to), total_ *= shrink;
    for (float& sum : sums_) sum *= shrink;
    return largest_ == -INFINITY ? 0 : largest_;
  }

  const float out_scale_;
  float largest_ = -INFINITY, total_ = 0, sums_[4 * kFours] = {};
};

/// Eight lanes have a span of a row.
template <int kFours, class Out>
WOOTZ_DEVICE void merge_few(const MergeParams<Out>& p, const Part& part, int warp, int warps) {
  const Divisor& spans = p.row_spans[kFours / 4];
#pragma unroll 1
  for (int span = 4 * warp + lane_index() / 8; span < part.rows * spans.value(); span += 4 * warps) {
    const int row = span / spans, four = span % spans * 8 * kFours + lane_index() % 8;
    if (four < p.row_fours.value()) Blend<kFours>(p, part, row, four, 0, 1).store(p, {part, p.group, row}, four);
  }
}

WOOTZ_INLINE int ways_shift_for(unsigned parts) { return std::min<int>(std::bit_width((parts - 1) / kLoads), 5); }

/// A warp's lanes are `across` fours, times so many ways among the parts.
template <class Out>
WOOTZ_DEVICE void merge_many(const MergeParams<Out>& p, const Part& part, int warp, int warps) {
  const int ways_shift = ways_shift_for(part.count), across = kWarp >> ways_shift;
  const int way = lane_index() >> (5 - ways_shift), fours = part.rows * p.row_fours.value();
#pragma unroll 1
  for (int first = warp * across; first < fours; first += warps * across) {
    const int own = min(first + (lane_index() & across - 1), fours - 1), row = own / p.row_fours;
    Blend<1> blend(p, part, row, own % p.row_fours, way, 1 << ways_shift);
    if (ways_shift) blend.join(across);
    blend.store(p, {part, p.group, row}, own % p.row_fours, way == 0 && first + lane_index() < fours);
  }
}

template <class Out>
__global__ void __launch_bounds__(kWarps* kWarp, kSmMerges) merge_kernel(const __grid_constant__ MergeParams<Out> p) {
  const int warp = blockIdx.x * kWarps + warp_index(), owner = warp / p.owner_warps;
  warm_parameters(p);
  pdl::release_and_wait();
#pragma unroll 1
  for (int i = 0; i < p.owned && owner < p.owners; ++i) {
    Part part = p.parts[owner * p.owned + i];
    part.index = uniform(part.index), part.count = uniform(part.count), part.rows = uniform(part.rows);
    if (part.count <= max(part.index, 1)) continue;
    // Neighbouring work goes to different parts' warps, and so to different SMs.
    const int own = warp % p.owner_warps * part.count + part.index, warps = part.count * p.owner_warps.value();
    if (part.count > 4) {
      merge_many(p, part, own, warps);
    } else {
      part.count > 2 ? merge_few<2>(p, part, own, warps) : merge_few<4>(p, part, own, warps);
    }
  }
}

}  // namespace

void merge_parts(const Context& context, const Attention& a, const Schedule& s) {
  const int row_fours = s.partials.row_fours, owned = s.pass.balanced ? 2 : 1, owners = s.partials.slots / owned;
  const int fours = std::min(s.partials.slot_rows, s.pass.rows) * row_fours;
  // Enough for one round with the likely number of parts, but no more than start at once.
  const int parts = std::max(s.pass.balanced ? s.request_gangs.value() : s.most_splits, kLoads);
  const int64_t wanted = ceil_div(int64_t{fours} << ways_shift_for(parts), kWarp * parts);
  // Spare ones serve ragged batches, but an FP8 product could not start beside them for lack of registers.
  const int64_t owner_warps = clamp<int64_t>(context.info().sms * kSmMerges * kWarps / owners, 1,
                                             std::max<int64_t>(wanted, a.out_scale ? 1 : kWarps));
  with_slot_output(a, [&]<class T, bool kCodes>() {
    using Out = SlotOutput<T, kCodes>;
    const MergeParams<Out> params{.parts = s.parts,
                                  .partials = s.partials,
                                  .out = {Output<T>(a)},
                                  .lse = a.lse,
                                  .group = s.group,
                                  .owner_warps = Divisor(owner_warps),
                                  .row_fours = Divisor(row_fours),
                                  .row_spans = {Divisor(ceil_div(row_fours, 16)), Divisor(ceil_div(row_fours, 32))},
                                  .owners = owners,
                                  .owned = owned,
                                  .in_order = s.team.interleaves};
    launch<merge_kernel<Out>>(context, {.blocks = ceil_div(owners * owner_warps, kWarps), .threads = kWarps * kWarp},
                              params);
  });
}

}  // namespace wootz
