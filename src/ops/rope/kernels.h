#pragma once

#include "core/view.h"
#include "wootz/rope.h"

namespace wootz {

void cuda_rope(Context& context, const RopeArgs& args);
void cpu_rope(Context& context, const RopeArgs& args);

/// The arguments as both kernels read them. A token's heads are numbered through q, then k, then v.
template <class T>
struct RopeParams {
  View<T, 3> q, k, v;
  View<T, 4> k_cache, v_cache;
  View<const T> cos_sin;
  View<const float> wide_cos_sin;  ///< Used instead, if the table is float32.
  Indices positions, slots;
  const T *q_weight, *k_weight;
  int64_t last_position, cache_slots, page_size;
  int q_heads, kv_heads, heads, dim, half;
  bool interleaved;
  float eps;

  explicit RopeParams(const RopeArgs& args)
      : q(args.q),
        k(args.k),
        v(args.v),
        k_cache(args.k_cache),
        v_cache(args.v_cache),
        cos_sin(args.cos_sin),
        wide_cos_sin(args.cos_sin.dtype == DType::float32 ? args.cos_sin : Tensor{}),
        positions(args.positions),
        slots(args.slots),
        q_weight(data_of<const T>(args.q_weight)),
        k_weight(data_of<const T>(args.k_weight)),
        last_position(args.cos_sin.shape[0] - 1),
        cache_slots(args.slots ? args.k_cache.shape[0] * args.k_cache.shape[1] : 0),
        page_size(args.k_cache.shape[1]),
        q_heads(static_cast<int>(args.q.shape[1])),
        kv_heads(args.k ? static_cast<int>(args.k.shape[1]) : 0),
        heads(q_heads + (args.v ? 2 : 1) * kv_heads),
        dim(static_cast<int>(args.q.shape[2])),
        half(static_cast<int>(args.cos_sin.shape[1] / 2)),
        interleaved(args.interleaved != 0),
        eps(static_cast<float>(args.eps)) {}

  /// Does the share of one head that falls to `lane` of `lanes`. `total` sums a number over those lanes.
  template <class Total>
  WOOTZ_INLINE void process(int64_t token, int head, int lane, int lanes, Total total) const {
    const bool is_q = head < q_heads, is_v = head >= q_heads + kv_heads;
    const int index = is_q ? head : head - q_heads - (is_v ? kv_heads : 0);
    T* x = (is_q ? q : is_v ? v : k).row(token, index);
    const T* weight = is_q ? q_weight : is_v ? nullptr : k_weight;
    const int64_t slot = is_q || !cache_slots ? -1 : slots[token];
    const int64_t position = clamp<int64_t>(positions[token], 0, last_position);
    auto cached = [&]() -> T* {
      if (slot < 0 || slot >= cache_slots) return nullptr;
      return (is_v ? v_cache : k_cache).row(slot / page_size, slot % page_size, index);
    };

    float scale = 1;
    if (weight) {
      float squares = 0;
      for (int i = lane; i < dim; i += lanes) squares += float(x[i]) * float(x[i]);
      scale = 1 / sqrtf(total(squares) / static_cast<float>(dim) + eps);
    }
    auto normalised = [&](int i) { return weight ? T(float(x[i]) * scale * float(weight[i])) : x[i]; };
    auto load = [&](int i) { return weight ? float(x[i]) * scale * float(weight[i]) : float(x[i]); };
    auto table = [&](int i) { return wide_cos_sin ? wide_cos_sin.row(position)[i] : float(cos_sin.row(position)[i]); };

    const int pairs = is_v ? 0 : half;
    for (int i = lane; i < pairs; i += lanes) {
      const int first = interleaved ? 2 * i : i, second = interleaved ? first + 1 : first + half;
      const float a = load(first), b = load(second), cos = table(i), sin = table(half + i);
      const T rotated[2] = {T(a * cos - b * sin), T(b * cos + a * sin)};
      x[first] = rotated[0], x[second] = rotated[1];
      if (T* cache = cached()) cache[first] = rotated[0], cache[second] = rotated[1];
    }
    for (int i = 2 * pairs + lane; i < dim; i += lanes) {
      const T value = normalised(i);
      if (weight) x[i] = value;
      if (T* cache = cached()) cache[i] = value;
    }
  }
};

}  // namespace wootz
