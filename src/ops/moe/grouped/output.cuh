// How sums leave the grouped kernel: as rows in shared memory, which the copy engine stores during the next
// main loop. The last few go one by one, so that no store reaches into another expert's rows.
#pragma once

#include "device/wgmma.cuh"
#include "ops/moe/grouped/params.cuh"
#include "ops/moe/piece.cuh"

namespace wootz {

template <class Product>
class GroupedOutput {
  static constexpr TileShape kShape = Product::kShape;
  static constexpr bool kSwapped = kShape.swapped(), kActivates = serves_first_product(kShape);
  static constexpr int kTeamPairs = team_pairs(kShape);

 public:
  WOOTZ_DEVICE GroupedOutput(const GroupedParams& params, Product& product, int warp)
      : p(params), product(product), warp(warp), side_by_side(kSwapped ? warp / wgmma::kWarps : 0) {}

  WOOTZ_DEVICE void store(const NoteOf<Product>& note, int count) const {
    if (!kSwapped && 16 * warp >= count) return;
    if constexpr (!Product::kBlockScaled) scale(note);
    await_stores();
    sync_team();
    if (kActivates && p.pair_bytes < 4) {
      p.gate.with([&](auto gate) {
        product.for_each([&](int, int, float& first, float& second) { first = gate(first, second); });
      });
    }
    p.dtype == DType::float16 ? stage<Float16>(note, count) : stage<BFloat16>(note, count);
    publish_shared();
    sync_team();
    start_copies(note, count);
  }

 private:
  WOOTZ_DEVICE void sync_team() const { kSwapped ? sync_some(3 + side_by_side, wgmma::kThreads) : __syncwarp(); }

  WOOTZ_DEVICE SharedAddress staged_row(int token, int pair_bytes) const {
    return dynamic_shared_memory() + p.staging_offset +
           (side_by_side * p.form.tokens + token) * staging_pitch(TileShape{kShape}, pair_bytes);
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

  /// Two at a time, as the card does it.
  template <class T>
  WOOTZ_DEVICE static std::array<float, 2> rounded(float first, float second) {
    const auto narrow = bit_cast<std::array<T, 2>>(make_pair<T>(first, second));
    return {float(narrow[0]), float(narrow[1])};
  }

  template <class Unit, class Convert>
  WOOTZ_DEVICE void stage_units(Convert unit_of) const {
    constexpr int kPitch = staging_pitch(kShape, sizeof(Unit));
    const SharedAddress own = staged_row(product.token, sizeof(Unit)) + product.pair % kTeamPairs * sizeof(Unit);
    product.for_each([&](int token, int pair, float& first, float& second) {
      shared<Unit>(own + token * kPitch + pair * sizeof(Unit)) = unit_of(first, second);
    });
  }

  template <class T>
  WOOTZ_DEVICE void stage(const NoteOf<Product>& note, int count) const {
    if (!kActivates || p.pair_bytes == 4) return stage_pairs<T>();
    if (!Product::kBlockScaled || p.pair_bytes == 2) {
      return stage_units<uint16_t>([](float first, float) { return make_pair<T>(first, 0); });
    }
    if constexpr (Product::kBlockScaled && kActivates) stage_codes<T>(note, count);
  }

  template <class T>
  WOOTZ_DEVICE void stage_pairs() const {
    if constexpr (kSwapped) {
      stage_units<uint32_t>([](float first, float second) { return make_pair<T>(first, second); });
    } else {
      const SharedAddress own = staged_row(16 * warp + lane_index() % 16, 4) + lane_index() / 16 * kPieceBytes;
      product.template for_each_square<T>(
          [&](int, int pair, const uint32_t(&square)[4]) { wgmma::store_matrices(own + 4 * pair, square); });
    }
  }

  /// A token's activations in this tile are one group, which four lanes share. Those past the width are zero.
  template <class T>
  WOOTZ_DEVICE void stage_codes(const NoteOf<Product>& note, int count) const {
    static_assert(kTeamPairs == kFp8ChunkColumns);
    float scales[2] = {};
    product.for_each(
        [&](int token, int, float& first, float&) { scales[token / 8] = fmaxf(scales[token / 8], fabsf(first)); });
    const auto largest = rounded<T>(scales[0], scales[1]);
    for (int i = 0; i < 2; ++i) {
      scales[i] = Fp8Coder::scale_of(warp_reduce<4>(largest[i], Max{}), p.power_of_two);
      const int token = product.token + 8 * i;
      if (token < count && product.pair == 0)
        p.out_scales(note.first + token, note.first_pair / kTeamPairs) = scales[i];
    }
    const Fp8Coder coders[2] = {{scales[0], true}, {scales[1], true}};
    constexpr int kPitch = staging_pitch(kShape, 1);
    const SharedAddress own = staged_row(product.token, 1) + product.pair;
    float upper = 0;
    product.for_each([&](int token, int pair, float& first, float&) {
      if (token == 0) return void(upper = first);
      const auto values = rounded<T>(upper, first);
      const uint16_t codes = make_e4m3_pair(coders[0].scaled(values[0]), coders[1].scaled(values[1]));
      shared<uint8_t>(own + pair) = codes, shared<uint8_t>(own + 8 * kPitch + pair) = codes >> 8;
    });
  }

  WOOTZ_DEVICE void start_copies(const NoteOf<Product>& note, int count) const {
    const int team = uniform(note.first_pair) / kTeamPairs + side_by_side, first_row = uniform(note.first);
    const int team_bytes = kTeamPairs * p.pair_bytes, bytes = min(team_bytes, p.out_bytes - team * team_bytes);
    const int first = kSwapped ? warp % wgmma::kWarps * kStoredRows : 16 * warp;
    const int end = kSwapped ? count : min(count, first + 16);
    if (bytes > 0 && elect()) {
#pragma unroll 1
      for (int token = first; token < end; token += (kSwapped ? wgmma::kWarps : 1) * kStoredRows) {
        if (token + kStoredRows <= end && bytes == team_bytes) {
          p.out_boxes.store(staged_row(token, p.pair_bytes), {0, team, first_row + token, 0});
          continue;
        }
#pragma unroll 1
        for (int row = token; row < min(token + kStoredRows, end); ++row) {
          store_bulk(p.out.row(first_row + row) + team * team_bytes, staged_row(row, p.pair_bytes), bytes);
        }
      }
    }
    __syncwarp();
  }

  const GroupedParams& p;
  Product& product;
  const int warp, side_by_side;  ///< Warpgroups whose slabs are weights stage different columns.
};

}  // namespace wootz
