// How a warp of the direct kernels fills its own ring, with `cp.async`.
//
// An item is a strip of one group's expert. A team of warps takes every so many items, and splits their steps. Copies
// run ahead across the ends of items, so memory does not idle while sums are finished.
#pragma once

#include "device/copy.cuh"
#include "ops/linear/streaming/formats.cuh"
#include "ops/moe/direct/groups.cuh"
#include "ops/moe/direct/params.cuh"

namespace wootz {

/// A warp's items and its shared memory. A stage has the weights, x as [lines][members] swizzled rows, and any scales.
template <class Format, Projection kProjection>
struct WarpShare {
  static constexpr bool kPacked = Format::kPacked, kGroups = kHasGroupScales<Format>;
  static constexpr bool kQuantized = kPacked || kGroups || Format::kFp8;
  static constexpr bool kFp8X = sizeof(typename Format::Operand) == 1, kDown = kProjection == Projection::down;
  static constexpr int kStages = steps_in_ring(kPacked), kChunks = chunks_per_step(kPacked);
  static constexpr int kChunkBytes = chunk_bytes(kPacked), kWeightBytes = kChunks * kChunkBytes;
  /// Of a step of a 16-bit row of x. A lane has the same piece of every kRowsAtOnce-th member.
  static constexpr int kPieces = kGroups ? 32 : (kQuantized ? 16 : 8), kRowsAtOnce = kWarp / kPieces;

  const DirectParams& p;
  const DirectLayout& l = p.layout;
  const Groups groups{p.layout, p.routing};
  const int warp = warp_index(), lane = lane_index();
  const int team = 1 << l.team_shift, team_warp = warp & (team - 1);
  const int first_item = kDown ? warp >> l.team_shift : (warp >> l.team_shift) * gridDim.x + blockIdx.x;
  const SharedAddress ring = dynamic_shared_memory() + warp * kStages * l.stage_bytes;
  int items = 0;

  WOOTZ_DEVICE void count_items(int group_count) { items = kDown ? group_count : group_count * p.strips.value(); }
  WOOTZ_DEVICE int item_stride() const { return (kDown ? 1 : gridDim.x) * (kDirectWarps >> l.team_shift); }
  WOOTZ_DEVICE int group_of(int item) const { return kDown ? item : item / p.strips; }
  WOOTZ_DEVICE int strip_of(int item) const { return kDown ? blockIdx.x : item % p.strips; }
  WOOTZ_DEVICE int x_row(int group, int member) const {
    const int slot = groups.member(group, member);
    return kDown ? slot : p.routing.token_of(slot);
  }

  WOOTZ_DEVICE int x_piece(int member, int piece) const {
    return kWeightBytes + swizzled((piece / 8 << l.group_shift) + member, piece % 8);
  }
  WOOTZ_DEVICE int weight_scale(int row) const { return l.scales_offset + 4 * row; }
  WOOTZ_DEVICE int chunk_scale(int member) const { return weight_scale(kStripRows + member); }
  WOOTZ_DEVICE int group_scales() const { return weight_scale(kStripRows); }
};

template <class Share>
class WarpFeed {
  static constexpr bool kPacked = Share::kPacked;
  static constexpr int kWeightBytes = Share::kWeightBytes, kPieces = Share::kPieces, kRowsAtOnce = Share::kRowsAtOnce;

 public:
  WOOTZ_DEVICE explicit WarpFeed(const Share& share) : s(share), p(share.p) { enter(s.first_item); }

  WOOTZ_DEVICE bool has_more() const { return item_ < s.items; }

  WOOTZ_DEVICE void copy_weights(SharedAddress stage) const {
    if (Share::kQuantized) copy_float(stage + s.weight_scale(s.lane), scale_ + (kPacked ? 0 : step_ * p.scale_step));
    if (Share::kGroups) copy_group_scales(stage + s.group_scales(), group_scales_, step_, nvfp4::words_of(p.spec));
    if (!p.whole) return copy_ragged_weights(stage);
    for_each_piece(
        stage, [](SharedAddress to, const char* from) { copy_or_zero<kPieceBytes>(to, from, true, Eviction::first); });
  }

  WOOTZ_DEVICE void prefetch_weights() const {
    if (p.whole) for_each_piece(0, [](SharedAddress, const char* from) { prefetch_line(from); });
  }

  WOOTZ_DEVICE void copy_x(SharedAddress stage) const {
    if (Share::kGroups || !p.plain_x) return copy_any_x(stage);
    const char* from = p.x.data + (step_ * int64_t{kPieces} + s.lane % kPieces) * kPieceBytes;
#pragma unroll
    for (int i = 0; i < kTileTokens / kRowsAtOnce; ++i) {
      if (i > 0 && i * kRowsAtOnce >= size_) break;
      const int member = i * kRowsAtOnce + s.lane / kPieces, row = static_cast<uint16_t>(x_rows_ >> 16 * i);
      copy_async_if(member < size_, stage + s.x_piece(member, s.lane % kPieces),
                    from + int64_t{row} * static_cast<int>(p.x.strides[0]), kPieceBytes);
    }
  }

  WOOTZ_DEVICE void advance() {
    step_ += s.team;
    if (step_ >= s.l.steps) enter(item_ + s.item_stride());
  }

  /// All of these, with few branches on the usual way.
  WOOTZ_DEVICE void refill(SharedAddress stage) {
    if (!has_more()) return;
    if (!Share::kGroups && p.plain_x) {
      __builtin_assume(p.whole);
      copy_weights(stage), copy_x(stage);
    } else {
      copy_weights(stage), copy_any_x(stage);
    }
    advance();
  }

 private:
  WOOTZ_DEVICE void enter(int item) {
    item_ = item, step_ = s.team_warp;
    if (!has_more()) return;
    const int group = s.group_of(item), strip = s.strip_of(item), expert = s.groups.expert(group);
    size_ = s.groups.size(group);
    weights_ = p.weights + expert * p.expert_pitch;
    if constexpr (kPacked) {
      weights_ += int64_t{strip} * p.chunks * Share::kChunkBytes + s.lane * kPieceBytes;
    } else {
      weights_ += (p.whole ? (strip * kStripPairs + s.lane / 8) * p.pair_pitch : 0) + s.lane % 8 * kPieceBytes;
    }
    if (Share::kQuantized) scale_ = p.scales.of<kPacked>(expert, strip * kStripPairs + s.lane / 2, s.lane % 2);
    if (Share::kGroups) group_scales_ = p.scales.of_groups(expert, strip * kStripPairs + s.lane / 2, s.lane % 2);
    x_rows_ = 0;
#pragma unroll
    for (int i = 0; !Share::kGroups && i < kTileTokens / kRowsAtOnce; ++i) {
      if (i > 0 && i * kRowsAtOnce >= size_) break;
      x_rows_ |= uint64_t(s.x_row(group, min(i * kRowsAtOnce + s.lane / kPieces, size_ - 1))) << 16 * i;
    }
  }

  /// Calls `visit(target, source)` for this lane's pieces of a step of `whole` weights. A target is no sum, for
  /// `copy_or_zero`'s sake.
  template <class Visit>
  WOOTZ_DEVICE void for_each_piece(SharedAddress stage, Visit visit) const {
    const char* from = weights_ + int64_t{step_} * (kPacked ? kWeightBytes : kRowBytes);
    const int row = s.lane / 8;
    if constexpr (kPacked) {
      const SharedAddress own = (stage + row * kRowBytes) ^ s.lane % 8 * kPieceBytes;
#pragma unroll
      for (int i = 0; i < kWeightBytes; i += kWarp * kPieceBytes) {
        if (i + kWarp * kPieceBytes <= kWeightBytes || i + row * kRowBytes < kWeightBytes) visit(own + i, from + i);
      }
    } else {
      const SharedAddress own = (stage + row * kRowBytes) ^ (s.lane % 8 ^ row) * kPieceBytes;
#pragma unroll
      for (int pair = 0; pair < kStripPairs; pair += 4, from += 4 * p.pair_pitch) {
        const SharedAddress to = (own ^ pair % 8 * kPieceBytes) + pair * kRowBytes;
        visit(to, from), visit(to + kStripPairs * kRowBytes, from + p.side_pitch);
      }
    }
  }

  /// With zeros past K. Rows past n are left as they are: they only reach sums that are dropped.
  WOOTZ_DEVICE void copy_ragged_weights(SharedAddress stage) const {
    if constexpr (kPacked) {
      const int bytes = min(Share::kChunks, p.chunks - Share::kChunks * step_) * Share::kChunkBytes;
      for_each_piece(stage, [&](SharedAddress to, const char* from) {
        copy_async(to, to < stage + bytes ? from : p.weights, to < stage + bytes ? kPieceBytes : 0);
      });
    } else {
      const int64_t byte = int64_t{step_} * kRowBytes, left = p.row_bytes - byte - s.lane % 8 * kPieceBytes;
      const int bytes = static_cast<int>(clamp<int64_t>(left, 0, kPieceBytes));
#pragma unroll 1
      for (int row = s.lane / 8; row < kStripRows; row += 4) {
        const int64_t source = row_of(p.spec, s.strip_of(item_) * kStripPairs + row % kStripPairs, row / kStripPairs);
        if (source >= p.spec.n) continue;
        copy_piece(stage + swizzled(row, s.lane % 8), bytes ? weights_ + source * p.row_pitch + byte : p.weights, bytes,
                   p.weights_aligned);
      }
    }
  }

  WOOTZ_DEVICE void copy_any_x(SharedAddress stage) const {
    const int piece = s.lane % kPieces, pieces = Share::kFp8X && !p.rounding.rounds() ? kPieces / 2 : kPieces;
    const int64_t byte = (int64_t{step_} * pieces + piece) * kPieceBytes;
    const int bytes = static_cast<int>(clamp<int64_t>(p.x_bytes - byte, 0, kPieceBytes));
#pragma unroll 1
    for (int member = s.lane / kPieces; member < size_ && piece < pieces; member += kRowsAtOnce) {
      const int row = s.x_row(s.group_of(item_), member);
      copy_piece(stage + s.x_piece(member, piece), p.x.row(row) + (bytes ? byte : 0), bytes, p.x_aligned);
      if (Share::kFp8X && !Share::kDown && p.x_scales.chunk_stride && piece == 0) {
        copy_float(stage + s.chunk_scale(member), p.x_scales.at(row, step_));
      }
    }
  }

  const Share& s;
  const DirectParams& p;
  int item_, step_, size_;
  // This lane's sources in the item's first step.
  uint64_t x_rows_;  ///< Of 16 bits each.
  const char* weights_;
  const float *scale_, *group_scales_;
};

}  // namespace wootz
