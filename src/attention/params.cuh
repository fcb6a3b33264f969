// What the kernels on tensor cores are told, and the launches that go before and after them.
#pragma once

#include <array>
#include <numbers>

#include "attention/problem.h"
#include "attention/schedule.h"
#include "device/copy.cuh"
#include "device/launch.cuh"
#include "device/mma.cuh"
#include "device/upcast.cuh"

namespace wootz {

template <class T>
struct Output {
  View<T, 3> rows;
  const float* scale;
  int width;

  explicit Output(const Attention& a)
      : rows(a.out), scale(data_of<const float>(a.out_scale)), width(static_cast<int>(a.value_dim())) {}

  WOOTZ_DEVICE float load_scale() const { return scale ? *scale : 1; }

  /// Where the code of the value at `place` goes.
  WOOTZ_DEVICE uint8_t* code_of(const T* place) const {
    return reinterpret_cast<uint8_t*>(rows.data) + (place - rows.data);
  }

  WOOTZ_DEVICE static uint32_t codes(uint32_t pair, float inverse) {
    const auto values = bit_cast<std::array<T, 2>>(pair);
    return make_e4m3_pair(float(values[0]) * inverse, float(values[1]) * inverse);
  }
};

/// For kernels that finish split tiles. They are all latency, so they know when compiled whether they write FP8.
template <class T, bool kCodes>
struct SlotOutput : Output<T> {
  WOOTZ_DEVICE float load_scale() const { return kCodes ? *this->scale : 1; }

  /// Fours of a slot's row that lie 8 apart, times `factor`. Unless they are `in_order`, a four is two pairs that lie 8
  /// columns apart.
  template <int kCount>
  WOOTZ_DEVICE void store(Head at, int first_four, bool in_order, const float (&acc)[kCount], float factor,
                          float own_scale, bool wanted = true) const {
    const int first = in_order ? 4 * first_four : first_four / 4 * 16 + first_four % 4 * 2;
    const float inverse = 1 / own_scale;
    T* row = this->rows.row(at.token, at.head);
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int column = first + i / 2 * 32 + i % 2 * (in_order ? 2 : 8);
      const uint32_t pair = make_pair<T>(acc[2 * i] * factor, acc[2 * i + 1] * factor);
      const bool exists = wanted & (column < this->width);
      if constexpr (kCodes) {
        if (exists) *reinterpret_cast<uint16_t*>(this->code_of(row + column)) = this->codes(pair, inverse);
      } else {
        store_if(exists, reinterpret_cast<uint32_t*>(row + column), pair);
      }
    }
  }
};

/// Calls `visit<T, kCodes>()`.
template <class Visit>
void with_slot_output(const Attention& a, Visit visit) {
  with_16bit_type(a.q.dtype, [&]<class T>() {
    a.out_scale ? visit.template operator()<T, true>() : visit.template operator()<T, false>();
  });
}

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

  WOOTZ_DEVICE uint32_t index_of(const Rows& queries, const KvSplit& split, int row) const {
    const Head at(split, schedule.group, row);
    return row < split.rows ? queries.index(at.token, at.head) : Rows::kNone;
  }
};

template <class T>
struct AttentionParams : PassParams {
  Sinks<T> sinks;
  Output<T> out;
  View<float> lse;
  bool fp8;
  float upcast_scale;  ///< What makes up for the upcast of cached values.
  float scale;         ///< To base 2, as the transform is.
  ScoreTransform<float> transform;

  AttentionParams(const Attention& a, const Schedule& schedule)
      : PassParams(a, schedule),
        sinks(a),
        out(a),
        lse(a.lse),
        fp8(a.fp8()),
        upcast_scale(fp8 ? kUpcastScale<T> : 1),
        scale(static_cast<float>(a.scale * std::numbers::log2e * upcast_scale)),
        transform(a, std::numbers::log2e) {}
};

/// Writes the prefix sums, and any queue.
void prepare_pass(const Context& context, const Attention& a, const Schedule& schedule);

/// Finishes the tiles that were split.
void combine_splits(const Context& context, const Attention& a, const Schedule& schedule);
void combine_fixed_splits(const Context& context, const Attention& a, const Schedule& schedule);

template <auto kKernel, class Params>
void launch_pass(const Context& context, const Attention& a, const Grid& grid, const Params& params) {
  if (needs_prefix_sums(a, params.schedule)) prepare_pass(context, a, params.schedule);
  launch<kKernel>(context, grid, params);
  if (params.schedule.partials.slots)
    (params.schedule.config.order == Order::free ? combine_splits : combine_fixed_splits)(context, a, params.schedule);
}

}  // namespace wootz
