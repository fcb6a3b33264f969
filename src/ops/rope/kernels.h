#pragma once

#include "core/paging.h"
#include "wootz/rope.h"

namespace wootz {

void check_op(const Context& context, const RopeArgs& args);

/// Whether lanes that have eight values each, or two eights that lie 256 apart, can rotate a head.
inline bool rotates_in_eights(const RopeArgs& a) {
  const int64_t rotated = a.cos_sin.shape[1];
  return rotated % (a.interleaved ? 8 : 16) == 0 && (rotated <= 256 || (rotated == 512 && !a.interleaved));
}

void cuda_vector_rope(Context& context, const RopeArgs& args);
void cuda_rope(Context& context, const RopeArgs& args);

/// The arguments as both kernels read them. A token's heads are numbered through q, then k, then v.
template <class T, class Cached>
struct RopeParams {
  /// One of q, k and v.
  struct Kind {
    View<T, 3> x;
    const T* weight;
    View<Cached, 4> cache;
    CacheScale scale;
    int heads, dim;

    Kind(const Tensor& x, const Tensor& weight, const Tensor& cache = {}, const Tensor& scale = {})
        : x(x),
          weight(data_of<const T>(weight)),
          cache(cache),
          scale(scale),
          heads(static_cast<int>(x.shape[1])),
          dim(static_cast<int>(x.shape[2])) {}
  };

  Kind q, k, v;
  View<const T> cos_sin;
  View<const float> wide_cos_sin;  ///< Used instead, if the table is float32.
  Indices positions, slots;
  int64_t last_position, cache_slots, page_size;
  int half;
  bool interleaved;
  float eps, offset;

  explicit RopeParams(const RopeArgs& args)
      : q(args.q, args.q_weight),
        k(args.k, args.k_weight, args.k_cache, args.k_scale),
        v(args.v, args.v_weight, args.v_cache, args.v_scale),
        cos_sin(args.cos_sin),
        wide_cos_sin(args.cos_sin.dtype == DType::float32 ? args.cos_sin : Tensor{}),
        positions(args.positions),
        slots(args.slots),
        last_position(args.cos_sin.shape[0] - 1),
        cache_slots(args.k_cache.shape[0] * args.k_cache.shape[1]),
        page_size(args.k_cache.shape[1]),
        half(static_cast<int>(args.cos_sin.shape[1] / 2)),
        interleaved(args.interleaved != 0),
        eps(static_cast<float>(args.eps)),
        offset(static_cast<float>(args.offset)) {}

  WOOTZ_INLINE int heads() const { return q.heads + k.heads + v.heads; }

  /// `head` then counts within that kind.
  WOOTZ_INLINE const Kind& kind_of(int& head) const {
    const bool is_q = head < q.heads, is_v = head >= q.heads + k.heads;
    head -= is_q ? 0 : q.heads + (is_v ? k.heads : 0);
    return is_q ? q : is_v ? v : k;
  }

  /// Does the share of one head that falls to `lane` of `lanes`. `total` sums a number over those lanes.
  template <class Total>
  WOOTZ_INLINE void process(int64_t token, int head, int lane, int lanes, Total total) const {
    const bool is_v = head >= q.heads + k.heads;
    const Kind& kind = kind_of(head);
    T* x = kind.x.row(token, head);
    const int pairs = is_v ? 0 : half;
    const int64_t slot = kind.cache ? slots[token] : -1;
    const int64_t position = pairs ? clamp<int64_t>(positions[token], 0, last_position) : 0;
    const float cache_scale = kind.scale[head];
    auto store = [&](int i, T value, bool changed) {
      if (changed && !is_v) x[i] = value;
      if (slot < 0 || slot >= cache_slots) return;
      Cached& cached = kind.cache.row(slot / page_size, slot % page_size, head)[i];
      if constexpr (std::is_same_v<T, Cached>) {
        cached = cache_scale == 1 ? value : T(float(value) / cache_scale);
      } else {
        cached = Cached(float(value) / cache_scale);
      }
    };

    float scale = 1;
    if (kind.weight) {
      float squares = 0;
      for (int i = lane; i < kind.dim; i += lanes) squares += float(x[i]) * float(x[i]);
      scale = 1 / sqrtf(total(squares) / static_cast<float>(kind.dim) + eps);
    }
    auto load = [&](int i) {
      return kind.weight ? float(x[i]) * scale * (float(kind.weight[i]) + offset) : float(x[i]);
    };
    auto table = [&](int i) { return wide_cos_sin ? wide_cos_sin.row(position)[i] : float(cos_sin.row(position)[i]); };

    for (int i = lane; i < pairs; i += lanes) {
      const int first = interleaved ? 2 * i : i, second = interleaved ? first + 1 : first + half;
      const float a = load(first), b = load(second), cos = table(i), sin = table(half + i);
      store(first, T(a * cos - b * sin), true), store(second, T(b * cos + a * sin), true);
    }
    for (int i = 2 * pairs + lane; i < kind.dim; i += lanes) store(i, kind.weight ? T(load(i)) : x[i], kind.weight);
  }
};

/// Calls `body(params)`.
template <class Body>
void with_rope_params(const RopeArgs& args, Body&& body) {
  with_float_type(args.q ? args.q.dtype : args.k.dtype, [&]<class T>() {
    with_cached_type<T>(args.k_cache, [&]<class Cached>() { body(RopeParams<T, Cached>(args)); });
  });
}

inline int64_t tokens_of(const RopeArgs& args) { return (args.q ? args.q : args.k).shape[0]; }

}  // namespace wootz
