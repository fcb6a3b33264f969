// Blends the runs of tiles that several blocks had, in their order. It is all latency, so a round of runs is loaded at
// once, and a lane works out the factors of each. A warp has a span of a row, and a lane four columns.

#include "device/pdl.cuh"
#include "ops/attention/blend.cuh"
#include "ops/attention/results.cuh"

namespace wootz {
namespace {

constexpr int kWarps = 4;

/// The largest of `first` and the values of the lanes before this one.
WOOTZ_DEVICE float largest_before(float value, float first) {
  value = __shfl_up_sync(~0U, value, 1);
  value = lane_index() ? value : first;
  for (int distance = 1; distance < kWarp; distance *= 2) value = fmaxf(value, __shfl_up_sync(~0U, value, distance));
  return value;
}

template <class T, bool kCodes, int kRound>
__global__ void __launch_bounds__(kWarps* kWarp)
    blend_kernel(const __grid_constant__ AttentionParams<T> p, Divisor tile_blocks, Divisor row_spans) {
  const Schedule& s = p.schedule;
  const Partials& slots = s.partials;
  const int tile = blockIdx.x / tile_blocks, span = blockIdx.x % tile_blocks * kWarps + warp_index();
  const int row = span / row_spans, four = span % row_spans * kWarp + lane_index();
  const SlotOutput<T, kCodes> out{p.out};
  warm_parameters(p);
  pdl::release_and_wait();
  if (row >= slots.slot_rows) return;
  const float out_scale = out.load_scale();
  const Part part = s.parts[tile];

  RunBlend blend;
  float sums[4] = {};
  // The first round does not wait to learn which of its slots are used.
  int first = 0, count = s.most_splits;
#pragma unroll 1
  do {
    const int slot = tile * s.most_splits + first, own_slot = slot + min(lane_index(), count - first - 1);
    const float log_sum = *slots.log_sum(own_slot, row), total = *slots.total(own_slot, row);
    const auto* from = reinterpret_cast<const float4*>(slots.four(slot, row, min(four, slots.row_fours - 1)));
    float4 values[kRound];
#pragma unroll
    for (int i = 0; i < kRound; ++i) {
      if (first + i < count) values[i] = from[i * slots.slot_rows * slots.row_fours];
    }
    count = uniform(part.count);
    if (count < 2 || row >= uniform(part.rows)) return;

    const float before = largest_before(log_sum, blend.largest);
    const RunBlend::Factors own(before, log_sum);
    blend.largest = __shfl_sync(~0U, fmaxf(before, log_sum), min(kRound, count - first) - 1);
#pragma unroll
    for (int i = 0; i < kRound; ++i) {
      if (first + i >= count) break;
      RunBlend::Factors factors;
      factors.shrink = __shfl_sync(~0U, own.shrink, i), factors.weight = __shfl_sync(~0U, own.weight, i);
      blend.admit(factors, __shfl_sync(~0U, total, i));
      blend.add(sums[0], values[i].x), blend.add(sums[1], values[i].y);
      blend.add(sums[2], values[i].z), blend.add(sums[3], values[i].w);
    }
  } while ((first += kRound) < count);
  if (four >= slots.row_fours) return;
  const Head at(part, s.group, row);
  out.store(at, four, s.team.interleaves, sums, blend.finish(p, at, four == 0), out_scale);
}

}  // namespace

void blend_runs(const Context& context, const Attention& a, const Schedule& s) {
  constexpr int kShortRound = 8;
  const int row_spans = ceil_div(s.partials.row_fours, kWarp);
  const int tile_blocks = ceil_div(s.partials.slot_rows * row_spans, kWarps);
  with_slot_output(a, [&]<class T, bool kCodes>() {
    auto run = [&]<int kRound>() {
      launch<blend_kernel<T, kCodes, kRound>>(context, {int64_t{s.tiles.value()} * tile_blocks, kWarps * kWarp},
                                              AttentionParams<T>(a, s), Divisor(tile_blocks), Divisor(row_spans));
    };
    s.most_splits <= kShortRound ? run.template operator()<kShortRound>() : run.template operator()<kWarp>();
  });
}

}  // namespace wootz
