// Attention for rows that tensor cores cannot take: of odd widths, or unaligned. A warp has one head of one query.

#include "device/pdl.cuh"
#include "device/reduce.cuh"
#include "ops/attention/kernels.h"
#include "ops/attention/params.cuh"

namespace wootz {
namespace {

constexpr int kLaneSums = 512 / kWarp;

template <class T, class Cached>
__global__ void scalar_attention_kernel(const __grid_constant__ AttentionParams<T> p, Divisor heads) {
  const int token = blockIdx.x / heads, head = blockIdx.x % heads, kv_head = head / p.schedule.group;
  pdl::release_and_wait();
  const int request = p.batch.owner(token), keys = p.batch.keys(request);
  const Range visible = p.batch.visible(keys - (p.batch.tokens(request).end - token), keys);

  float largest = p.sinks[head], total = largest != -INFINITY, sums[kLaneSums] = {};
  for (int key = visible.begin; key < visible.end; ++key) {
    const Slot slot = p.pages.slot(request, key);
    const auto* k = reinterpret_cast<const Cached*>(p.pages.row(p.k.rows, slot, kv_head));
    const auto* v = reinterpret_cast<const Cached*>(p.pages.row(p.v.rows, slot, kv_head));
    float score = 0;
    for (int i = lane_index(); k && i < p.q.dim; i += kWarp) score += float(*p.q.at(token, head, i)) * float(k[i]);
    score = warp_reduce(score, Sum{}) * p.scale * p.k.scale[kv_head];
    if (p.softcap > 0) score = p.softcap * tanhf(score / p.softcap);
    if (score == -INFINITY) continue;

    const float before = largest;
    largest = fmaxf(largest, score);
    const float shrink = expf(before - largest), weight = expf(score - largest);
    total = total * shrink + weight;
#pragma unroll
    for (int i = 0; i < kLaneSums; ++i) {
      const int column = i * kWarp + lane_index();
      sums[i] = sums[i] * shrink + (v && column < p.value_dim ? weight * float(v[column]) : 0);
    }
  }

  const float factor = total == 0 ? 0 : p.v.scale[kv_head] / total;
#pragma unroll
  for (int i = 0; i < kLaneSums; ++i) {
    const int column = i * kWarp + lane_index();
    if (column < p.value_dim) p.out.row(token, head)[column] = T(sums[i] * factor);
  }
  if (p.lse && lane_index() == 0) p.lse.row(head)[token] = largest + logf(total);
}

}  // namespace

void cuda_scalar_attention(Context& context, const Attention& a) {
  with_16bit_type(a.q.dtype, [&]<class T>() {
    with_cached_type<T>(a.k_cache, [&]<class Cached>() {
      launch<scalar_attention_kernel<T, Cached>>(context, {.blocks = a.tokens() * a.heads(), .threads = kWarp},
                                                 AttentionParams<T>(a, {.group = Divisor(a.group())}),
                                                 Divisor(a.heads()));
    });
  });
}

}  // namespace wootz
