// Merges the parts of split tiles. It is bound by the latency of L2, so all of a tile's slots share its work: one with
// many parts then has many warps, and each thread has one round of loads.

#include "device/pdl.cuh"
#include "ops/attention/softmax.cuh"

namespace wootz {
namespace {

constexpr int kWarps = 4;
constexpr int kRound = 8;  ///< The parts that a thread loads at once.

template <class T>
struct MergeParams {
  Schedule schedule;
  View<T, 3> out;
  View<float> lse;
  Divisor row_fours, slot_warps;
};

/// Four columns of a softmax over parts.
struct Blend {
  float largest = -INFINITY, total = 0;
  float4 sum = {};

  WOOTZ_DEVICE void raise(float to) {
    const float shrink = to > largest ? fast_exp2(largest - to) : 1;
    largest = fmaxf(largest, to), total *= shrink;
    sum = {sum.x * shrink, sum.y * shrink, sum.z * shrink, sum.w * shrink};
  }

  WOOTZ_DEVICE void add(float log_sum, float4 part) {
    const float weight = log_sum == -INFINITY ? 0 : fast_exp2(log_sum - largest);
    total += weight;
    sum = {sum.x + weight * part.x, sum.y + weight * part.y, sum.z + weight * part.z, sum.w + weight * part.w};
  }

  /// With the lanes that are multiples of `apart` away.
  WOOTZ_DEVICE void join(int apart) {
    float most = largest;
    for (int i = apart; i < kWarp; i *= 2) most = fmaxf(most, __shfl_xor_sync(~0U, most, i));
    raise(most);
    for (int i = apart; i < kWarp; i *= 2) {
      auto add_other = [&](float& value) { value += __shfl_xor_sync(~0U, value, i); };
      add_other(total), add_other(sum.x), add_other(sum.y), add_other(sum.z), add_other(sum.w);
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp) merge_kernel(const __grid_constant__ MergeParams<T> p) {
  const Schedule& s = p.schedule;
  const int warp = blockIdx.x * kWarps + warp_index();
  pdl::release_and_wait();
  if (warp / p.slot_warps >= s.slots) return;
  const Part part = s.parts[warp / p.slot_warps];
  if (part.count == 0) return;

  // A warp's lanes are `across` fours of columns, times so many ways among the parts.
  const int ways_shift = min(32 - __clz((part.count - 1) / kRound), 5), across = kWarp >> ways_shift;
  const int way = lane_index() >> (5 - ways_shift), fours = part.rows * p.row_fours.value();
  const int own_warp = part.index * p.slot_warps.value() + warp % p.slot_warps;
#pragma unroll 1
  for (int first = own_warp * across; first < fours; first += part.count * p.slot_warps.value() * across) {
    const int four = min(first + (lane_index() & across - 1), fours - 1), row = four / p.row_fours;
    Blend blend;
#pragma unroll 1
    for (int next = way; next < part.count; next += kRound << ways_shift) {
      float log_sums[kRound], most = -INFINITY;
      float4 values[kRound];
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        const int index = next + (i << ways_shift);
        const int64_t first_row = int64_t{part.slot(index)} * s.slot_rows;
        log_sums[i] = -INFINITY, values[i] = {};
        if (index >= part.count) continue;
        log_sums[i] = s.log_sums[first_row + row];
        values[i] = reinterpret_cast<const float4*>(s.partials)[first_row * p.row_fours.value() + four];
      }
      for (const float log_sum : log_sums) most = fmaxf(most, log_sum);
      blend.raise(most);
#pragma unroll
      for (int i = 0; i < kRound; ++i) blend.add(log_sums[i], values[i]);
    }
    blend.join(across);

    if (way > 0 || first + lane_index() >= fours) continue;
    const Head at(part, s.group, row);
    const float by = blend.total == 0 ? 0 : __fdividef(1, blend.total);
    const float4 sum = blend.sum;
    store_results(p.out.row(at.token, at.head) + four % p.row_fours * 4,
                  {sum.x * by, sum.y * by, sum.z * by, sum.w * by});
    if (p.lse && four % p.row_fours == 0) p.lse.row(at.head)[at.token] = (blend.largest + __log2f(blend.total)) * kLn2;
  }
}

}  // namespace

void merge_parts(const Context& context, const Attention& a, const Schedule& schedule) {
  const int64_t fours = std::min(schedule.slot_rows, schedule.pass.rows) * a.value_dim() / 4;
  const int64_t slot_warps = ceil_div(fours, kWarp * KNOB("MW", 4));
  with_16bit_type(a.q.dtype, [&]<class T>() {
    launch<merge_kernel<T>>(context,
                            {.blocks = ceil_div(schedule.slots * slot_warps, kWarps), .threads = kWarps * kWarp},
                            MergeParams<T>{schedule, a.out, a.lse, Divisor(a.value_dim() / 4), Divisor(slot_warps)});
  });
}

}  // namespace wootz
