// What the kernels on tensor cores are told, and the launches that go before and after them.
#pragma once

#include "core/launch.cuh"
#include "ops/attention/passes.h"

namespace wootz {

inline int KNOB(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
inline constexpr float kLog2E = 1.442695041f, kLn2 = 0.693147181f;

/// K or V, in bytes.
struct CacheView {
  View<const char, 4> rows;
  int row_bytes;
  bool halves;  ///< Whether rows are made of aligned eights of bytes only, as FP8 may be.
  CacheScale scale;

  CacheView(const Tensor& cache, const Tensor& scale)
      : rows(bytes_of(cache)),
        row_bytes(static_cast<int>(cache.shape[3] * size_of(cache.dtype))),
        halves(row_bytes % 16 || !rows_aligned(16, cache)),
        scale(scale) {}
};

template <class T>
struct AttentionParams {
  Schedule schedule;
  Batch batch;
  PageTable pages;
  Queries<T> q;
  CacheView k, v;
  Sinks<T> sinks;
  View<T, 3> out;
  View<float> lse;
  int value_dim;
  float scale, softcap;
  bool fp8;

  AttentionParams(const Attention& a, const Schedule& schedule)
      : schedule(schedule),
        batch(a),
        pages(a.pages()),
        q(a),
        k(a.k_cache, a.k_scale),
        v(a.v_cache, a.v_scale),
        sinks(a),
        out(a.out),
        lse(a.lse),
        value_dim(static_cast<int>(a.value_dim())),
        scale(static_cast<float>(a.scale)),
        softcap(static_cast<float>(a.softcap)),
        fp8(a.fp8()) {}
};

/// Writes the running sums, and readies a queue.
void prepare_pass(const Context& context, const Attention& a, const Schedule& schedule);

/// Finishes the tiles that were split.
void merge_parts(const Context& context, const Attention& a, const Schedule& schedule);

template <auto kKernel, class Params>
void launch_pass(const Context& context, const Attention& a, const Grid& grid, const Params& params) {
  if (needs_sums(a, params.schedule)) prepare_pass(context, a, params.schedule);
  launch<kKernel>(context, grid, params);
  if (params.schedule.slots) merge_parts(context, a, params.schedule);
}

}  // namespace wootz
