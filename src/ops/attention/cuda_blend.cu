// Blends the runs of tiles that several blocks had, in their order. A thread has four columns of a row.

#include "device/pdl.cuh"
#include "ops/attention/blend.cuh"
#include "ops/attention/results.cuh"

namespace wootz {
namespace {

constexpr int kThreads = 128, kLoads = 12;

template <class T, bool kCodes>
__global__ void __launch_bounds__(kThreads)
    blend_kernel(const __grid_constant__ AttentionParams<T> p, Divisor tile_blocks, Divisor row_fours) {
  const Partials& slots = p.schedule.partials;
  const int own = blockIdx.x % tile_blocks * kThreads + threadIdx.x, row = own / row_fours, four = own % row_fours;
  const SlotOutput<T, kCodes> out{p.out};
  warm_parameters(p);
  pdl::release_and_wait();
  const float out_scale = out.load_scale();
  const Part part = p.schedule.parts[blockIdx.x / tile_blocks];
  if (part.count < 2 || row >= part.rows) return;

  RunBlend blend;
  float sums[4] = {};
#pragma unroll 1
  for (int first = 0; first < part.count; first += kLoads) {
    float4 values[kLoads];
    float log_sums[kLoads], totals[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int slot = part.first_slot + min(first + i, part.count - 1);
      values[i] = *reinterpret_cast<const float4*>(slots.four(slot, row, four));
      log_sums[i] = *slots.log_sum(slot, row), totals[i] = *slots.total(slot, row);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + i >= part.count) break;
      blend.admit(log_sums[i], totals[i]);
      blend.add(sums[0], values[i].x), blend.add(sums[1], values[i].y);
      blend.add(sums[2], values[i].z), blend.add(sums[3], values[i].w);
    }
  }
  const Head at(part, p.schedule.group, row);
  out.store(at, four, p.schedule.team.interleaves, sums, blend.finish(p, at, four == 0), out_scale);
}

}  // namespace

void blend_runs(const Context& context, const Attention& a, const Schedule& s) {
  const int tile_blocks = ceil_div(s.partials.slot_rows * s.partials.row_fours, kThreads);
  with_slot_output(a, [&]<class T, bool kCodes>() {
    launch<blend_kernel<T, kCodes>>(context, {.blocks = int64_t{s.tiles.value()} * tile_blocks, .threads = kThreads},
                                    AttentionParams<T>(a, s), Divisor(tile_blocks), Divisor(s.partials.row_fours));
  });
}

}  // namespace wootz
