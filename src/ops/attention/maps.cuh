// The caches as the copy engine sees them.
#pragma once

#include <numeric>

#include "device/bulk_copy.cuh"
#include "ops/attention/params.cuh"

namespace wootz {

struct CacheMaps {
  TensorMap k, v;
  int box_keys = 0;  ///< Of one copy, or 0 if the engine is not to serve this cache.

  CacheMaps() = default;

  /// For runs of so many `keys`, which begin at their multiples.
  CacheMaps(const Attention& a, int64_t keys) {
    if (a.page_table) keys = std::gcd(a.k_cache.shape[1], keys);
    if (keys < 8 || !mappable(a.k_cache) || !mappable(a.v_cache)) return;
    box_keys = static_cast<int>(keys);
    k = map_of(a.k_cache), v = map_of(a.v_cache);
  }

  /// By one thread.
  WOOTZ_DEVICE void prefetch() const { k.prefetch(), v.prefetch(); }

 private:
  static bool mappable(const Tensor& cache) {
    auto fits = [&](int d) { return cache.shape[d] == 1 || (cache.strides[d] > 0 && cache.strides[d] >> 38 == 0); };
    return cache.elements() && cache.shape[0] <= INT32_MAX && cache.shape[1] <= INT32_MAX && fits(0) && fits(1) &&
           fits(2) && !Rows(cache).halves;
  }

  TensorMap map_of(const Tensor& cache) const {
    const Tensor t = bytes_of(cache);
    return {t.data,
            t.shape[3] * size_of(cache.dtype),
            {{t.shape[1], t.strides[1], box_keys}, {t.shape[2], t.strides[2]}, {t.shape[0], t.strides[0]}}};
  }
};

}  // namespace wootz
