// A warp's way through its share of a projection, with the formats and the product of the streaming kernel.
#pragma once

#include "device/barrier.cuh"
#include "ops/moe/direct/feed.cuh"
#include "ops/moe/piece.cuh"

namespace wootz {

/// The scale of a row of x, unless it has one for each chunk.
WOOTZ_DEVICE float& row_scale(const DirectLayout& layout, int row) {
  return shared<float>(dynamic_shared_memory() + layout.row_scales + 4 * row);
}

template <class Format, Projection kProjection>
class WarpStream {
  using Share = WarpShare<Format, kProjection>;
  using Sums = float[2][1][4];
  static constexpr int kStages = Share::kStages;

 public:
  WOOTZ_DEVICE explicit WarpStream(const WarpShare<Format, kProjection>& share)
      : s(share), p(share.p), l(share.l), feed(share) {}

  /// Requests a lap of weights, calls `before_x`, and then requests their x.
  template <class Wait>
  WOOTZ_DEVICE void start(Wait before_x) {
    WarpFeed<Share> ahead = feed;
#pragma unroll 1
    for (int slot = 0; slot < kStages && ahead.has_more(); ++slot, ahead.advance()) ahead.copy_weights(stage(slot));
    if (Share::kDown && ahead.has_more()) ahead.prefetch_weights();
    before_x();
#pragma unroll 1
    for (int slot = 0; slot < kStages; ++slot) {
      if (feed.has_more()) feed.copy_x(stage(slot)), feed.advance();
      commit_copies();
    }
  }

  /// Calls `finish(slot, pair, first, second)` with the scaled sums of each pair of rows, in one thread of the team.
  template <class Finish>
  WOOTZ_DEVICE void run(Finish finish) {
    int x_at[Share::kChunks];
    for (int chunk = 0; chunk < Share::kChunks; ++chunk) {
      // Rows past the group's last member only reach sums that are dropped.
      const int rows = 1 << l.group_shift;
      pin(x_at[chunk] = Share::kWeightBytes + x_offset<Format>(chunk, rows, addressed_token<Format>() & (rows - 1)));
    }
    SharedAddress at = s.ring;
#pragma unroll 1
    for (int item = s.first_item; item < s.items; item += s.item_stride()) {
      const int group = s.group_of(item), size = s.groups.size(group);
      Sums sums = {};
      float2 row_scales[2];
#pragma unroll 1
      for (int step = s.team_warp; step < l.steps; step += s.team) {
        await_copies<kStages - 1>();
        __syncwarp();
        if ((Share::kFp8X || Share::kGroups) && p.rounding.rounds()) round_x(at, group, size), __syncwarp();
        multiply(sums, row_scales, at, x_at);
        __syncwarp();
        feed.refill(at);
        commit_copies();
        at = at == stage(kStages - 1) ? s.ring : at + l.stage_bytes;
      }
      meet(sums, row_scales, item, group, size, finish);
    }
  }

 private:
  WOOTZ_DEVICE SharedAddress stage(int slot) const { return s.ring + slot * l.stage_bytes; }
  WOOTZ_DEVICE bool has_chunk_scales() const { return Share::kFp8X && p.chunk_scaled; }

  /// In place.
  WOOTZ_DEVICE void round_x(SharedAddress at, int group, int size) const {
    const int piece = s.lane % Share::kPieces;
    int member = s.lane / Share::kPieces;
#pragma unroll 1
    do {
      // Lanes without a member repeat the last, and store nothing.
      const int own = min(member, size - 1);
      RowPiece values(shared<uint4>(at + s.x_piece(own, piece)), p.dtype);
      float scale = p.rounding.by_group ? 1 : row_scale(l, s.x_row(group, own));
      if constexpr (Share::kFp8X) {
        const uint2 codes = values.to_fp8(p.rounding, scale);
        __syncwarp();
        if (member < size) shared<uint2>(at + s.x_piece(own, piece / 2) + piece % 2 * sizeof(codes)) = codes;
        if (member < size && piece == 0) shared<float>(at + s.chunk_scale(own)) = scale;
      } else {
        const uint4 rounded = values.to_nvfp4(scale).bits(p.dtype);
        __syncwarp();
        if (member < size) shared<uint4>(at + s.x_piece(own, piece)) = rounded;
      }
      member += Share::kRowsAtOnce;
    } while (member - s.lane / Share::kPieces < size);
  }

  WOOTZ_DEVICE void multiply(Sums& sums, float2 (&row_scales)[2], SharedAddress at,
                             const int (&x_at)[Share::kChunks]) const {
    for (int tile = 0; Share::kQuantized && tile < 2; ++tile) {
      row_scales[tile] = shared<float2>(at + s.weight_scale(2 * (8 * tile + s.lane / 4)));
    }
    const float2 x = has_chunk_scales() ? shared<float2>(at + s.chunk_scale(s.lane % 4 * 2)) : float2{1, 1};
    static_assert(!Format::kFp8 || Share::kChunks == 1);
    Sums unscaled = {};
#pragma unroll
    for (int chunk = 0; chunk < Share::kChunks; ++chunk) {
      const auto weights = format_at<Format>(at + chunk * Share::kChunkBytes, at + s.group_scales());
      auto address = [&](int, int bits) { return at + (x_at[chunk] ^ bits); };
      multiply_chunk<1>(Format::kFp8 ? unscaled : sums, weights, address);
    }
    for (int tile = 0; Format::kFp8 && tile < 2; ++tile) {
      const float2 w = row_scales[tile];
      for (int j = 0; j < 4; ++j)
        sums[tile][0][j] += unscaled[tile][0][j] * ((j / 2 ? w.y : w.x) * (j % 2 ? x.y : x.x));
    }
  }

  /// Partial sums are float2[warps][members][pairs].
  template <class Finish>
  WOOTZ_DEVICE void meet(const Sums& sums, const float2 (&row_scales)[2], int item, int group, int size,
                         Finish finish) const {
    auto partial_sum = [&](int warp, int member, int pair) -> float2& {
      return shared<float2>(dynamic_shared_memory() + l.partial_sums +
                            (((warp << l.group_shift) + member) * kStripPairs + pair) * sizeof(float2));
    };
    auto sync_team = [&] { s.team > 1 ? sync_some(1 + (s.warp >> l.team_shift), kWarp * s.team) : __syncwarp(); };
    sync_team();
    for (int i = 0; i < 2; ++i) {
      for (int tile = 0; tile < 2; ++tile) {
        const float2 w = Share::kPacked || Share::kGroups ? row_scales[tile] : float2{1, 1};
        const float2 sum = {sums[tile][0][i] * w.x, sums[tile][0][i + 2] * w.y};
        if (const int member = s.lane % 4 * 2 + i; member < size)
          partial_sum(s.warp, member, 8 * tile + s.lane / 4) = sum;
      }
    }
    sync_team();
#pragma unroll 1
    for (int member = 2 * s.team_warp + s.lane / kStripPairs; member < size; member += 2 * s.team) {
      const int pair = s.lane % kStripPairs, first_warp = s.warp - s.team_warp;
      float2 sum = partial_sum(first_warp, member, pair);
      if (s.team > 1) {
#pragma unroll
        for (int i = 1; i < kDirectWarps; ++i) {
          const float2 part = i < s.team ? partial_sum(first_warp + i, member, pair) : float2{};
          sum = {sum.x + part.x, sum.y + part.y};
        }
      }
      const float factor =
          Format::kFactor * (Share::kQuantized && p.row_scaled ? row_scale(l, s.x_row(group, member)) : 1);
      finish(s.groups.member(group, member), s.strip_of(item) * kStripPairs + pair, sum.x * factor, sum.y * factor);
    }
  }

  const Share& s;
  const DirectParams& p;
  const DirectLayout& l;
  WarpFeed<Share> feed;
};

}  // namespace wootz
