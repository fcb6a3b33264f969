// How sums leave the grouped kernel: as 16-bit rows in shared memory, which the copy engine stores one by one during
// the next main loop. So no store reaches into another expert's rows.
#pragma once

#include "device/wgmma.cuh"
#include "ops/moe/grouped/params.cuh"

namespace wootz {

template <class Product>
class GroupedOutput {
  static constexpr TileShape kShape = Product::kShape;
  static constexpr bool kSwapped = kShape.swapped();
  static_assert(kShape.rows() == 2 * kTeamPairs * (kSwapped ? kShape.groups : 1));

 public:
  WOOTZ_DEVICE GroupedOutput(const GroupedParams& params, Product& product, int warp)
      : p(params), product(product), warp(warp), side_by_side(kSwapped ? warp / wgmma::kWarps : 0) {}

  WOOTZ_DEVICE void store(const NoteOf<Product>& note, int count) const {
    if (!kSwapped && 16 * warp >= count) return;
    if constexpr (!Product::kBlockScaled) scale(note);
    await_stores();
    sync_team();
    if (p.gate.activation == Activation::none) {
      p.dtype == DType::float16 ? stage<uint32_t, Float16>() : stage<uint32_t, BFloat16>();
    } else {
      p.gate.with([&](auto gate) {
        product.for_each([&](int, int, float& first, float& second) { first = gate(first, second); });
      });
      p.dtype == DType::float16 ? stage<uint16_t, Float16>() : stage<uint16_t, BFloat16>();
    }
    publish_shared();
    sync_team();
    start_copies(note, count);
  }

 private:
  WOOTZ_DEVICE void sync_team() const { kSwapped ? sync_some(1 + side_by_side, wgmma::kThreads) : __syncwarp(); }

  WOOTZ_DEVICE SharedAddress staged_row(int token) const {
    return dynamic_shared_memory() + p.staging_offset + (side_by_side * p.form.tokens + token) * p.staging_pitch;
  }

  WOOTZ_DEVICE void scale(const NoteOf<Product>& note) const {
    if (!p.scales) return;
    product.for_each([&](int, int pair, float& first, float& second) {
      const float2 sides = reinterpret_cast<const float2*>(note.row_scales)[product.pair + pair];
      first *= sides.x * Product::kFactor, second *= sides.y * Product::kFactor;
    });
    if (!p.x_scales) return;
    product.for_each([&](int token, int, float& first, float& second) {
      const float factor = note.token_scales[product.token + token];
      first *= factor, second *= factor;
    });
  }

  template <class Unit, class T>
  WOOTZ_DEVICE void stage() const {
    constexpr int kPitch = staging_pitch(sizeof(Unit));
    const SharedAddress own = staged_row(product.token) + product.pair % kTeamPairs * sizeof(Unit);
    product.for_each([&](int token, int pair, float& first, float& second) {
      shared<Unit>(own + token * kPitch + pair * sizeof(Unit)) = make_pair<T>(first, sizeof(Unit) == 4 ? second : 0);
    });
  }

  WOOTZ_DEVICE void start_copies(const NoteOf<Product>& note, int count) const {
    const int pair_bytes = p.gate.activation == Activation::none ? 4 : 2;
    const int byte = (note.first_pair + side_by_side * kTeamPairs) * pair_bytes;
    const int bytes = min(kTeamPairs * pair_bytes, p.out_bytes - byte);
    const int first = kSwapped ? warp % wgmma::kWarps : 16 * warp, step = kSwapped ? wgmma::kWarps : 1;
    const int end = kSwapped ? count : min(count, first + 16);
    char* to = p.out.row(uniform(note.first) + first) + uniform(byte);
    if (bytes > 0 && elect()) {
#pragma unroll 4
      for (int token = first; token < end; token += step, to += step * p.out.strides[0]) {
        store_bulk(to, staged_row(token), bytes);
      }
    }
    __syncwarp();
  }

  const GroupedParams& p;
  Product& product;
  const int warp, side_by_side;  ///< Warpgroups whose slabs are weights stage different columns.
};

}  // namespace wootz
