// A warp's way through its share of a projection, in a ring that it fills for itself with `cp.async`.
//
// An item is a strip of one group's expert. A team of warps takes every so many items, and splits their steps. Copies
// run ahead across the ends of items, so memory does not idle while sums are finished.
#pragma once

#include "device/barrier.cuh"
#include "device/copy.cuh"
#include "ops/linear/streaming/formats.cuh"
#include "ops/moe/direct/groups.cuh"
#include "ops/moe/direct/params.cuh"
#include "ops/moe/piece.cuh"

namespace wootz {

/// The scale of a row of x, unless it has one for each chunk.
WOOTZ_DEVICE float& row_scale(const DirectLayout& layout, int row) {
  return shared<float>(dynamic_shared_memory() + layout.row_scales + 4 * row);
}

template <class Format, Projection kProjection>
class WarpStream {
  static constexpr bool kPacked = Format::kPacked, kQuantized = kPacked || Format::kFp8;
  static constexpr bool kFp8X = sizeof(typename Format::Operand) == 1, kDown = kProjection == Projection::down;
  static constexpr int kStages = steps_in_ring(kPacked), kChunks = chunks_per_step(kPacked);
  static constexpr int kChunkBytes = chunk_bytes(kPacked), kWeightBytes = kChunks * kChunkBytes;
  /// Of a step of a 16-bit row of x. A lane has the same piece of every kRowsAtOnce-th row.
  static constexpr int kPieces = kQuantized ? 16 : 8, kRowsAtOnce = kWarp / kPieces;

 public:
  WOOTZ_DEVICE WarpStream(const DirectParams& params, const Groups& groups, int group_count)
      : p(params),
        l(params.layout),
        groups(groups),
        items(kDown ? group_count : group_count * p.strips.value()),
        team_warp(warp & ((1 << l.team_shift) - 1)),
        item_stride((kDown ? 1 : gridDim.x) * (kDirectWarps >> l.team_shift)),
        first_item((kDown ? 0 : blockIdx.x * (kDirectWarps >> l.team_shift)) + (warp >> l.team_shift)) {}

  /// Requests a lap of weights, calls `before_x`, and then requests their x.
  template <class Wait>
  WOOTZ_DEVICE void start(Wait before_x) {
    enter(ahead = {.item = first_item});
    Cursor x_at = ahead;
#pragma unroll 1
    for (int slot = 0; slot < kStages && ahead.item < items; ++slot, advance(ahead)) copy_weights(ahead, slot);
    if (kDown && ahead.item < items) prefetch_weights(ahead);
    before_x();
#pragma unroll 1
    for (int slot = 0; slot < kStages; ++slot) {
      if (x_at.item < items) copy_x(x_at, slot), advance(x_at);
      commit_copies();
    }
  }

  /// Calls `finish(slot, pair, first, second)` with the scaled sums of each pair of rows, in one thread of the team.
  template <class Finish>
  WOOTZ_DEVICE void run(Finish finish) {
    int slot = 0;
#pragma unroll 1
    for (int item = first_item; item < items; item += item_stride) {
      const int group = group_of(item), size = groups.size(group);
      float sums[2][1][4] = {};
      float2 row_scales[2];
#pragma unroll 1
      for (int step = team_warp; step < l.steps; step += 1 << l.team_shift) {
        await_copies<kStages - 1>();
        if (kQuantized && p.rounding.rounds()) round_x(slot, group, size);
        __syncwarp();
        multiply(sums, row_scales, slot, step);
        __syncwarp();
        if (ahead.item < items) copy_weights(ahead, slot), copy_x(ahead, slot), advance(ahead);
        commit_copies();
        slot = slot + 1 < kStages ? slot + 1 : 0;
      }
      meet(sums, row_scales, item, group, size, finish);
    }
  }

 private:
  struct Cursor {
    int item, step;
    const char* weights;  ///< This lane's, of the first step.
    const float* scale;
  };

  WOOTZ_DEVICE int group_of(int item) const { return kDown ? item : item / p.strips; }
  WOOTZ_DEVICE int strip_of(int item) const { return kDown ? blockIdx.x : item % p.strips; }
  WOOTZ_DEVICE int x_row(int slot) const { return kDown ? slot : p.routing.token_of(slot); }

  WOOTZ_DEVICE SharedAddress stage(int slot) const {
    return dynamic_shared_memory() + (warp * kStages + slot) * l.stage_bytes;
  }
  WOOTZ_DEVICE SharedAddress scales(int slot) const {
    return dynamic_shared_memory() + l.step_scales + (warp * kStages + slot) * kStepScaleBytes;
  }
  WOOTZ_DEVICE SharedAddress chunk_scale(int slot, int member) const {
    return scales(slot) + 4 * (kStripRows + member);
  }
  WOOTZ_DEVICE SharedAddress x_piece(int slot, int member, int piece) const {
    return stage(slot) + kWeightBytes + swizzled((piece / 8 << l.group_shift) + member, piece % 8);
  }
  WOOTZ_DEVICE bool has_chunk_scales() const { return kFp8X && (p.rounding.by_group || p.x_scales.chunk_stride); }

  WOOTZ_DEVICE void enter(Cursor& at) const {
    if (at.item >= items) return;
    const int expert = groups.expert(group_of(at.item)), strip = strip_of(at.item);
    at.step = team_warp;
    at.weights = p.weights + expert * p.expert_pitch;
    if constexpr (kPacked) {
      at.weights += int64_t{strip} * p.chunks * kChunkBytes + lane * kPieceBytes;
    } else {
      at.weights += (p.whole ? (strip * kStripPairs + lane / 8) * p.pair_pitch : 0) + lane % 8 * kPieceBytes;
    }
    if (kQuantized) at.scale = p.scales.of<kPacked>(expert, strip * kStripPairs + lane / 2, lane % 2);
  }

  WOOTZ_DEVICE void advance(Cursor& at) const {
    at.step += 1 << l.team_shift;
    if (at.step >= l.steps) at.item += item_stride, enter(at);
  }

  /// Calls `visit(offset in the stage, source)` for this lane's pieces of a step of packed or `whole` weights.
  template <class Visit>
  WOOTZ_DEVICE void for_each_piece(const Cursor& at, Visit visit) const {
    const char* from = at.weights + int64_t{at.step} * (kPacked ? kWeightBytes : kRowBytes);
    if constexpr (kPacked) {
      const int bytes = min(kChunks, p.chunks - kChunks * at.step) * kChunkBytes - lane * kPieceBytes;
#pragma unroll
      for (int i = 0; i < kWeightBytes; i += kWarp * kPieceBytes) {
        if (i + kWarp * kPieceBytes <= kChunkBytes || i < bytes) visit(i + lane * kPieceBytes, from + i);
      }
    } else {
#pragma unroll
      for (int pair = 0; pair < kStripPairs; pair += 4, from += 4 * p.pair_pitch) {
        const int to = swizzled(pair % 8 + lane / 8, lane % 8) + pair / 8 * 8 * kRowBytes;
        visit(to, from), visit(to + kStripPairs * kRowBytes, from + p.side_pitch);
      }
    }
  }

  WOOTZ_DEVICE void copy_weights(const Cursor& at, int slot) const {
    if (kQuantized)
      copy_float(scales(slot) + 4 * lane, at.scale + (p.spec.format == WeightFormat::fp8_block ? at.step : 0));
    SharedAddress to = stage(slot);
    if (kPacked || p.whole) {
      return for_each_piece(at, [&](int offset, const char* from) { copy_once(to + offset, from); });
    }
    const int64_t byte = int64_t{at.step} * kRowBytes;
    const int bytes = static_cast<int>(clamp<int64_t>(p.row_bytes - byte - lane % 8 * kPieceBytes, 0, kPieceBytes));
#pragma unroll 1
    for (int row = lane / 8; row < kStripRows; row += 4) {
      // Rows past n are left as they are: they only reach sums that are dropped.
      const int64_t source = row_of(p.spec, strip_of(at.item) * kStripPairs + row % kStripPairs, row / kStripPairs);
      if (source >= p.spec.n) continue;
      copy_piece(to + swizzled(row, lane % 8), bytes ? at.weights + source * p.row_pitch + byte : p.weights, bytes,
                 p.weights_aligned);
    }
  }

  WOOTZ_DEVICE void prefetch_weights(const Cursor& at) const {
    if (kPacked || p.whole) for_each_piece(at, [](int, const char* from) { prefetch_line(from); });
  }

  WOOTZ_DEVICE void copy_x(const Cursor& at, int slot) const {
    const int group = group_of(at.item), size = groups.size(group), piece = lane % kPieces;
    const int pieces = kFp8X && !p.rounding.rounds() ? kPieces / 2 : kPieces;
    const int64_t byte = (int64_t{at.step} * pieces + piece) * kPieceBytes;
    const int bytes = static_cast<int>(clamp<int64_t>(p.x_bytes - byte, 0, kPieceBytes));
#pragma unroll 1
    for (int member = lane / kPieces; member < size && piece < pieces; member += kRowsAtOnce) {
      const int row = x_row(groups.member(group, member));
      copy_piece(x_piece(slot, member, piece), p.x.row(row) + (bytes ? byte : 0), bytes, p.x_aligned);
      if (kFp8X && !kDown && p.x_scales.chunk_stride && piece == 0) {
        copy_float(chunk_scale(slot, member), p.x_scales.at(row, at.step));
      }
    }
  }

  /// In place. A lane takes the pieces that it copied.
  WOOTZ_DEVICE void round_x(int slot, int group, int size) const {
    const int piece = lane % kPieces;
#pragma unroll 1
    for (int first = 0; first < size; first += kRowsAtOnce) {
      const int member = first + lane / kPieces;
      const bool real = member < size;
      RowPiece values(real ? shared<uint4>(x_piece(slot, member, piece)) : uint4{}, p.dtype);
      float scale = real && !p.rounding.by_group ? row_scale(l, x_row(groups.member(group, member))) : 1;
      if constexpr (kFp8X) {
        const uint2 codes = values.to_fp8(p.rounding, scale);
        __syncwarp();
        if (real) shared<uint2>(x_piece(slot, member, piece / 2) + piece % 2 * sizeof(codes)) = codes;
        if (real && piece == 0) shared<float>(chunk_scale(slot, member)) = scale;
      } else if constexpr (kPacked) {
        const uint4 rounded = values.to_nvfp4(scale).bits(p.dtype);
        if (real) shared<uint4>(x_piece(slot, member, piece)) = rounded;
      }
    }
  }

  /// Rows of x past the group's last member only reach sums that are dropped.
  WOOTZ_DEVICE void multiply(float (&sums)[2][1][4], float2 (&row_scales)[2], int slot, int step) const {
    for (int tile = 0; kQuantized && tile < 2; ++tile)
      row_scales[tile] = shared<float2>(scales(slot) + (8 * tile + lane / 4) * 8);
    const float2 x = has_chunk_scales() ? shared<float2>(chunk_scale(slot, lane % 4 * 2)) : float2{1, 1};
    float unscaled[2][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk > 0 && kChunks * step + chunk >= p.chunks) break;
      const int size = 1 << l.group_shift, x_at[1] = {x_offset<Format>(chunk, size, lane / 4 & (size - 1))};
      multiply_chunk(sums, Format(stage(slot) + chunk * kChunkBytes), stage(slot) + kWeightBytes, x_at,
                     [&](int, const float(&partial)[2][4]) {
                       for (int i = 0; i < 8; ++i) unscaled[i / 4][i % 4] += partial[i / 4][i % 4];
                     });
    }
    for (int tile = 0; Format::kFp8 && tile < 2; ++tile) {
      const float2 w = row_scales[tile];
      for (int j = 0; j < 4; ++j) sums[tile][0][j] += unscaled[tile][j] * ((j / 2 ? w.y : w.x) * (j % 2 ? x.y : x.x));
    }
  }

  /// Partial sums are float2[warps][members][pairs].
  template <class Finish>
  WOOTZ_DEVICE void meet(const float (&sums)[2][1][4], const float2 (&row_scales)[2], int item, int group, int size,
                         Finish finish) const {
    auto partial_sum = [&](int of_warp, int member, int pair) -> float2& {
      return shared<float2>(dynamic_shared_memory() + l.partial_sums +
                            (((of_warp << l.group_shift) + member) * kStripPairs + pair) * sizeof(float2));
    };
    auto sync_team = [&] { sync_some(1 + (warp >> l.team_shift), kWarp << l.team_shift); };
    if (item != first_item) sync_team();
    for (int i = 0; i < 2; ++i) {
      for (int tile = 0; tile < 2 && lane % 4 * 2 + i < size; ++tile) {
        const float2 w = kPacked ? row_scales[tile] : float2{1, 1};
        partial_sum(warp, lane % 4 * 2 + i, 8 * tile + lane / 4) = {sums[tile][0][i] * w.x, sums[tile][0][i + 2] * w.y};
      }
    }
    sync_team();
#pragma unroll 1
    for (int member = 2 * team_warp + lane / kStripPairs; member < size; member += 2 << l.team_shift) {
      const int slot = groups.member(group, member), pair = lane % kStripPairs;
      float2 sum = {};
#pragma unroll 2
      for (int i = 0; i < 1 << l.team_shift; ++i) {
        const float2 part = partial_sum(warp - team_warp + i, member, pair);
        sum = {sum.x + part.x, sum.y + part.y};
      }
      const bool scaled = kQuantized && p.spec.activations != Precision::unquantized && !has_chunk_scales();
      const float factor = Format::kFactor * (scaled ? row_scale(l, x_row(slot)) : 1);
      finish(slot, strip_of(item) * kStripPairs + pair, sum.x * factor, sum.y * factor);
    }
  }

  const DirectParams& p;
  const DirectLayout& l;
  const Groups& groups;
  const int warp = warp_index(), lane = lane_index();
  const int items, team_warp, item_stride, first_item;
  Cursor ahead;
};

}  // namespace wootz
