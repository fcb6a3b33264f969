// Combines the KV splits of tiles. It is bound by the latency of L2, so all of a tile's slots share its work: one with
// many splits then has many warps, and each thread has about one round of loads.

#include "attention/softmax.cuh"
#include "device/pdl.cuh"

namespace wootz {
namespace {

constexpr int kWarps = 4, kSmCombiners = 8;
constexpr int kLoads = 8;  ///< Of a round.

template <class Out>
struct CombineParams {
  const KvSplit* splits;
  Partials partials;
  Out out;
  View<float> lse;
  Divisor group, owner_warps;
  Divisor row_fours, row_spans[2];  ///< Of 16 fours, and of 32.
  int owners, owned;                ///< Who has splits, and how many each.
  bool in_order;                    ///< Whether a four is neighbours, or two pairs that lie 8 apart.
};

/// kFours fours of columns of one row, over the splits so far.
template <int kFours>
class Combiner {
  static constexpr int kSplits = kLoads / kFours;

 public:
  /// Adds every `stride`-th split from `first`. The fours lie 8 apart.
  template <class Out>
  WOOTZ_DEVICE Combiner(const CombineParams<Out>& p, const KvSplit& split, int row, int four, int first, int stride)
      : out_scale_(p.out.load_scale()) {
    const Partials& slots = p.partials;
#pragma unroll 1
    for (; first < split.count; first += kSplits * stride) {
      float lses[kSplits], most = -INFINITY;
      float4 loaded[kSplits][kFours];
      // What does not exist is read as the last that does, and then has no weight or is not stored.
      auto slot = [&](int i) { return split.first_slot + min(first + i * stride, split.count - 1); };
#pragma unroll
      for (int i = 0; i < kSplits; ++i) {
        for (int j = 0; j < kFours; ++j) {
          loaded[i][j] = *reinterpret_cast<const float4*>(
              slots.four(slot(i), row, j ? min(four + 8 * j, slots.row_fours - 1) : four));
        }
      }
#pragma unroll
      for (int i = 0; i < kSplits; ++i) lses[i] = *slots.lse(slot(i), row);
      for (int i = 1; i < kSplits; ++i) lses[i] = first + i * stride < split.count ? lses[i] : -INFINITY;
      for (const float one : lses) most = fmaxf(most, one);
      const float shift = raise(most);
#pragma unroll
      for (int i = 0; i < kSplits; ++i) {
        const float weight = fast_exp2(lses[i] - shift);
        row_sum_ += weight;
        for (int j = 0; j < kFours; ++j) {
          float* sum = acc_ + 4 * j;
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
      row_sum_ += __shfl_xor_sync(~0U, row_sum_, i);
      for (float& sum : acc_) sum += __shfl_xor_sync(~0U, sum, i);
    }
  }

  template <class Out>
  WOOTZ_DEVICE void store(const CombineParams<Out>& p, Head at, int four, bool wanted = true) const {
    p.out.store(at, four, p.in_order, acc_, row_sum_ == 0 ? 0 : __fdividef(1, row_sum_), out_scale_, wanted);
    if (p.lse && wanted && four == 0) p.lse.row(at.head)[at.token] = (largest_ + __log2f(row_sum_)) * kLn2;
  }

 private:
  /// Returns what to subtract from LSEs.
  WOOTZ_DEVICE float raise(float to) {
    const float shrink = to > largest_ ? fast_exp2(largest_ - to) : 1;
    largest_ = fmaxf(largest_, to), row_sum_ *= shrink;
    for (float& sum : acc_) sum *= shrink;
    return largest_ == -INFINITY ? 0 : largest_;
  }

  const float out_scale_;
  float largest_ = -INFINITY, row_sum_ = 0, acc_[4 * kFours] = {};
};

/// Eight lanes have a span of a row.
template <int kFours, class Out>
WOOTZ_DEVICE void combine_few(const CombineParams<Out>& p, const KvSplit& split, int warp, int warps) {
  const Divisor& spans = p.row_spans[kFours / 4];
#pragma unroll 1
  for (int span = 4 * warp + lane_index() / 8; span < split.rows * spans.value(); span += 4 * warps) {
    const int row = span / spans, four = span % spans * 8 * kFours + lane_index() % 8;
    if (four < p.row_fours.value()) Combiner<kFours>(p, split, row, four, 0, 1).store(p, {split, p.group, row}, four);
  }
}

WOOTZ_INLINE int ways_shift_for(unsigned splits) { return std::min<int>(std::bit_width((splits - 1) / kLoads), 5); }

/// A warp's lanes are `across` fours, times so many ways among the splits.
template <class Out>
WOOTZ_DEVICE void combine_many(const CombineParams<Out>& p, const KvSplit& split, int warp, int warps) {
  const int ways_shift = ways_shift_for(split.count), across = kWarp >> ways_shift;
  const int way = lane_index() >> (5 - ways_shift), fours = split.rows * p.row_fours.value();
#pragma unroll 1
  for (int first = warp * across; first < fours; first += warps * across) {
    const int own = min(first + (lane_index() & across - 1), fours - 1), row = own / p.row_fours;
    Combiner<1> combiner(p, split, row, own % p.row_fours, way, 1 << ways_shift);
    if (ways_shift) combiner.join(across);
    combiner.store(p, {split, p.group, row}, own % p.row_fours, way == 0 && first + lane_index() < fours);
  }
}

template <class Out>
__global__ void __launch_bounds__(kWarps* kWarp, kSmCombiners)
    combine_kernel(const __grid_constant__ CombineParams<Out> p) {
  const int warp = blockIdx.x * kWarps + warp_index(), owner = warp / p.owner_warps;
  warm_parameters(p);
  pdl::release_and_wait();
#pragma unroll 1
  for (int i = 0; i < p.owned && owner < p.owners; ++i) {
    KvSplit split = p.splits[owner * p.owned + i];
    split.index = uniform(split.index), split.count = uniform(split.count), split.rows = uniform(split.rows);
    if (split.count <= max(split.index, 1)) continue;
    // Neighbouring work goes to different splits' warps, and so to different SMs.
    const int own = warp % p.owner_warps * split.count + split.index, warps = split.count * p.owner_warps.value();
    if (split.count > 4) {
      combine_many(p, split, own, warps);
    } else {
      split.count > 2 ? combine_few<2>(p, split, own, warps) : combine_few<4>(p, split, own, warps);
    }
  }
}

}  // namespace

void combine_splits(const Context& context, const Attention& a, const Schedule& s) {
  const int row_fours = s.partials.row_fours, owned = s.pass.balanced ? 2 : 1, owners = s.partials.slots / owned;
  const int fours = std::min(s.partials.slot_rows, s.pass.rows) * row_fours;
  // Enough for one round with the likely number of splits, but no more than start at once.
  const int splits = std::max(s.pass.balanced ? s.request_groups.value() : s.most_splits, kLoads);
  const int64_t wanted = ceil_div(int64_t{fours} << ways_shift_for(splits), kWarp * splits);
  // Spare ones serve ragged batches, but an FP8 GEMM could not start beside them for lack of registers.
  const int64_t owner_warps = clamp<int64_t>(context.info().sms * kSmCombiners * kWarps / owners, 1,
                                             std::max<int64_t>(wanted, a.out_scale ? 1 : kWarps));
  with_slot_output(a, [&]<class T, bool kCodes>() {
    using Out = SlotOutput<T, kCodes>;
    const CombineParams<Out> params{.splits = s.splits,
                                    .partials = s.partials,
                                    .out = {Output<T>(a)},
                                    .lse = a.lse,
                                    .group = s.group,
                                    .owner_warps = Divisor(owner_warps),
                                    .row_fours = Divisor(row_fours),
                                    .row_spans = {Divisor(ceil_div(row_fours, 16)), Divisor(ceil_div(row_fours, 32))},
                                    .owners = owners,
                                    .owned = owned,
                                    .in_order = s.config.interleaves};
    launch<combine_kernel<Out>>(context, {.blocks = ceil_div(owners * owner_warps, kWarps), .threads = kWarps * kWarp},
                                params);
  });
}

// Combines the fixed splits of tiles that several blocks had, in their order. It is all latency, so a round of them is
// loaded at once, and a lane works out the factors of each. A warp has a span of a row, and a lane four columns.

namespace {

/// The largest of `first` and the values of the lanes before this one.
WOOTZ_DEVICE float largest_before(float value, float first) {
  value = __shfl_up_sync(~0U, value, 1);
  value = lane_index() ? value : first;
  for (int distance = 1; distance < kWarp; distance *= 2) value = fmaxf(value, __shfl_up_sync(~0U, value, distance));
  return value;
}

template <class T, bool kCodes, int kRound>
__global__ void __launch_bounds__(kWarps* kWarp)
    combine_fixed_kernel(const __grid_constant__ AttentionParams<T> p, Divisor tile_blocks, Divisor row_spans) {
  const Schedule& s = p.schedule;
  const Partials& slots = s.partials;
  const int tile = blockIdx.x / tile_blocks, span = blockIdx.x % tile_blocks * kWarps + warp_index();
  const int row = span / row_spans, four = span % row_spans * kWarp + lane_index();
  const SlotOutput<T, kCodes> out{p.out};
  warm_parameters(p);
  pdl::release_and_wait();
  if (row >= slots.slot_rows) return;
  const float out_scale = out.load_scale();
  const KvSplit split = s.splits[tile];

  FixedCombiner combiner;
  float acc[4] = {};
  // The first round does not wait to learn which of its slots are used.
  int first = 0, count = s.most_splits;
#pragma unroll 1
  do {
    const int slot = tile * s.most_splits + first, own_slot = slot + min(lane_index(), count - first - 1);
    const float lse = *slots.lse(own_slot, row), row_sum = *slots.row_sum(own_slot, row);
    const auto* from = reinterpret_cast<const float4*>(slots.four(slot, row, min(four, slots.row_fours - 1)));
    float4 values[kRound];
#pragma unroll
    for (int i = 0; i < kRound; ++i) {
      if (first + i < count) values[i] = from[i * slots.slot_rows * slots.row_fours];
    }
    count = uniform(split.count);
    if (count < 2 || row >= uniform(split.rows)) return;

    const float before = largest_before(lse, combiner.largest);
    const FixedCombiner::Factors own(before, lse);
    combiner.largest = __shfl_sync(~0U, fmaxf(before, lse), min(kRound, count - first) - 1);
#pragma unroll
    for (int i = 0; i < kRound; ++i) {
      if (first + i >= count) break;
      FixedCombiner::Factors factors;
      factors.shrink = __shfl_sync(~0U, own.shrink, i), factors.weight = __shfl_sync(~0U, own.weight, i);
      combiner.admit(factors, __shfl_sync(~0U, row_sum, i));
      combiner.add(acc[0], values[i].x), combiner.add(acc[1], values[i].y);
      combiner.add(acc[2], values[i].z), combiner.add(acc[3], values[i].w);
    }
  } while ((first += kRound) < count);
  if (four >= slots.row_fours) return;
  const Head at(split, s.group, row);
  out.store(at, four, s.config.interleaves, acc, combiner.finish(p, at, four == 0), out_scale);
}

}  // namespace

void combine_fixed_splits(const Context& context, const Attention& a, const Schedule& s) {
  constexpr int kShortRound = 8;
  const int row_spans = ceil_div(s.partials.row_fours, kWarp);
  const int tile_blocks = ceil_div(s.partials.slot_rows * row_spans, kWarps);
  with_slot_output(a, [&]<class T, bool kCodes>() {
    auto run = [&]<int kRound>() {
      launch<combine_fixed_kernel<T, kCodes, kRound>>(context, {int64_t{s.tiles.value()} * tile_blocks, kWarps * kWarp},
                                                      AttentionParams<T>(a, s), Divisor(tile_blocks),
                                                      Divisor(row_spans));
    };
    s.most_splits <= kShortRound ? run.template operator()<kShortRound>() : run.template operator()<kWarp>();
  });
}

}  // namespace wootz
