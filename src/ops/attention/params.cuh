// What the kernels on tensor cores are told, and the launches that go before and after them.
#pragma once

#include <numbers>

#include "core/launch.cuh"
#include "device/widen.cuh"
#include "ops/attention/output.cuh"
#include "ops/attention/passes.h"
#include "ops/attention/rows.h"

namespace wootz {

inline constexpr float kLog2E = std::numbers::log2e_v<float>, kLn2 = std::numbers::ln2_v<float>;

/// What does not depend on the dtype.
struct PassParams {
  Schedule schedule;
  Batch batch;
  PageTable pages;
  Rows q, q_rope, k, v;
  CacheScale k_scale, v_scale;

  PassParams(const Attention& a, const Schedule& schedule)
      : schedule(schedule),
        batch(a),
        pages(a.pages()),
        q(a.q),
        q_rope(a.q_rope),
        k(a.k_cache),
        v(a.v_cache),
        k_scale(a.k_scale),
        v_scale(a.v_scale) {}

  WOOTZ_DEVICE uint32_t index_of(const Rows& cache, Slot slot, int kv_head) const {
    return slot.page < 0 ? Rows::kNone : cache.index(slot.page, slot.offset, kv_head);
  }

  WOOTZ_DEVICE uint32_t index_of(const Rows& queries, const Part& part, int row) const {
    const Head at(part, schedule.group, row);
    return row < part.rows ? queries.index(at.token, at.head) : Rows::kNone;
  }
};

template <class T>
struct AttentionParams : PassParams {
  Sinks<T> sinks;
  Output<T> out;
  View<float> lse;
  bool fp8;
  float widened;         ///< What makes up for the widening of cached values.
  float scale, softcap;  ///< To base 2.

  AttentionParams(const Attention& a, const Schedule& schedule)
      : PassParams(a, schedule),
        sinks(a),
        out(a),
        lse(a.lse),
        fp8(a.fp8()),
        widened(fp8 ? kWidenedScale<T> : 1),
        scale(static_cast<float>(a.scale * std::numbers::log2e * widened)),
        softcap(static_cast<float>(a.softcap * std::numbers::log2e)) {}
};

/// Writes the running sums, and any queue.
void prepare_pass(const Context& context, const Attention& a, const Schedule& schedule);

/// Finishes the tiles that were split.
void merge_parts(const Context& context, const Attention& a, const Schedule& schedule);
void blend_runs(const Context& context, const Attention& a, const Schedule& schedule);

template <auto kKernel, class Params>
void launch_pass(const Context& context, const Attention& a, const Grid& grid, const Params& params) {
  if (needs_sums(a, params.schedule)) prepare_pass(context, a, params.schedule);
  launch<kKernel>(context, grid, params);
  if (params.schedule.partials.slots)
    (params.schedule.team.order == Order::free ? merge_parts : blend_runs)(context, a, params.schedule);
}

}  // namespace wootz
