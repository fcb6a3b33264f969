// Attention for rows that tensor cores cannot take: of odd widths, or unaligned. A warp has one head of one query.

#include "attention/kernels.h"
#include "device/launch.cuh"
#include "device/pdl.cuh"
#include "device/reduce.cuh"

namespace wootz {
namespace {

constexpr int kLaneAcc = 512 / kWarp;

template <class T, class Cached>
struct Params {
  Batch batch;
  PageTable pages;
  Queries<T> q;
  View<const Cached, 4> k, v;
  CacheScale k_scale, v_scale;
  Sinks<T> sinks;
  View<T, 3> out;
  View<float> lse;
  Divisor heads, group;
  int value_dim;
  float scale;
  ScoreTransform<float> transform;
};

template <class T, class Cached>
__global__ void scalar_attention_kernel(const __grid_constant__ Params<T, Cached> p) {
  const int token = blockIdx.x / p.heads, head = blockIdx.x % p.heads, kv_head = head / p.group;
  pdl::release_and_wait();
  const int request = p.batch.owner(token), keys = p.batch.keys(request);
  const Range visible = p.batch.visible(keys - (p.batch.tokens(request).end - token), keys);

  float largest = p.sinks[head], total = largest != -INFINITY, acc[kLaneAcc] = {};
  for (int key = visible.begin; key < visible.end; ++key) {
    const Cached *k = p.pages.row(p.k, request, key, kv_head), *v = p.pages.row(p.v, request, key, kv_head);
    float score = 0;
    for (int i = lane_index(); k && i < p.q.dim; i += kWarp) score += float(*p.q.at(token, head, i)) * float(k[i]);
    score = p.transform(warp_reduce(score, Sum{}) * p.scale * p.k_scale[kv_head]);
    if (score == -INFINITY) continue;

    const float before = largest;
    largest = fmaxf(largest, score);
    const float shrink = expf(before - largest), weight = expf(score - largest);
    total = total * shrink + weight;
#pragma unroll
    for (int i = 0; i < kLaneAcc; ++i) {
      const int column = i * kWarp + lane_index();
      acc[i] = acc[i] * shrink + (v && column < p.value_dim ? weight * float(v[column]) : 0);
    }
  }

  const float factor = total == 0 ? 0 : p.v_scale[kv_head] / total;
#pragma unroll
  for (int i = 0; i < kLaneAcc; ++i) {
    const int column = i * kWarp + lane_index();
    if (column < p.value_dim) p.out.row(token, head)[column] = T(acc[i] * factor);
  }
  if (p.lse && lane_index() == 0) p.lse.row(head)[token] = largest + logf(total);
}

}  // namespace

void cuda_scalar_attention(Context& context, const Attention& a) {
  with_16bit_type(a.q.dtype, [&]<class T>() {
    with_cached_type<T>(a.k_cache, [&]<class Cached>() {
      const Params<T, Cached> params{.batch = Batch(a),
                                     .pages = a.pages(),
                                     .q = Queries<T>(a),
                                     .k = a.k_cache,
                                     .v = a.v_cache,
                                     .k_scale = a.k_scale,
                                     .v_scale = a.v_scale,
                                     .sinks = Sinks<T>(a),
                                     .out = a.out,
                                     .lse = a.lse,
                                     .heads = Divisor(a.heads()),
                                     .group = Divisor(a.group()),
                                     .value_dim = static_cast<int>(a.value_dim()),
                                     .scale = static_cast<float>(a.scale),
                                     .transform = ScoreTransform<float>(a)};
      launch<scalar_attention_kernel<T, Cached>>(context, {.blocks = a.tokens() * a.heads(), .threads = kWarp}, params);
    });
  });
}

}  // namespace wootz
