// The warp that brings a block-scaled product's scales into the streaming kernel's ring, beside either other feed.
#pragma once

#include "device/copy.cuh"
#include "ops/linear/scales.h"
#include "ops/linear/streaming/formats.cuh"
#include "ops/linear/streaming/span.cuh"

namespace wootz {

/// Within a stage: float[row_warps][depth][32] for the weight's rows, by pairs, then float[depth][tokens] for x.
/// Groups' scales are [row_warps][depth][kGroupScaleBytes] instead.
struct StagedScales {
  const Tiling& tiling;

  WOOTZ_DEVICE int of_weight(int strip, int chunk, int row) const {
    return tiling.scales_offset + ((strip * tiling.depth + chunk) * kStripRows + row) * sizeof(float);
  }

  WOOTZ_DEVICE int of_groups(int strip, int chunk) const {
    return tiling.scales_offset + (strip * tiling.depth + chunk) * kGroupScaleBytes;
  }

  WOOTZ_DEVICE int of_x(int chunk, int token) const {
    return of_weight(tiling.row_warps, 0, chunk * round_up(tiling.block_tokens, kTileTokens) + token);
  }
};

template <bool kOfGroups>
WOOTZ_DEVICE void feed_scales(const BlockScales& scales, const WeightSpec& spec, const Tiling& tiling,
                              const BlockSpan& span) {
  const Ring ring{tiling.ring};
  const StagedScales staged{tiling};
  const int lane = lane_index();
  auto copy_weights = [&](int slot, int chunk) {
#pragma unroll 1
    for (int strip = 0; strip < span.strips; ++strip) {
      const int64_t row = row_of(spec, (span.first_strip + strip) * kStripPairs + lane / 2, lane % 2);
      const int own = min(row, spec.n - 1), words = nvfp4::words_of(spec);
      const float* from =
          kOfGroups ? scales.weight.data + nvfp4::tiles_at(spec) + nvfp4::first_word(own, words) : scales.of_row(own);
#pragma unroll 1
      for (int i = 0; i < span.chunks_from(chunk); ++i) {
        kOfGroups ? copy_group_scales(ring.stage(slot) + staged.of_groups(strip, i), from, chunk + i, words)
                  : copy_float(ring.stage(slot) + staged.of_weight(strip, i, lane), from + chunk + i);
      }
    }
  };
  auto copy_x = [&](int slot, int chunk) {
#pragma unroll 1
    for (int token = lane % kTileTokens; !kOfGroups && scales.x && token < span.tokens; token += kTileTokens) {
#pragma unroll 1
      for (int i = lane / kTileTokens; i < span.chunks_from(chunk); i += kWarp / kTileTokens) {
        copy_float(ring.stage(slot) + staged.of_x(i, token), scales.x.at(span.first_token + token, chunk + i));
      }
    }
    ring.filled(slot).arrive_after_copies();
  };
  ring.fill(
      span.chunks, true, copy_weights, [](int) {}, copy_x);
  finish_copies();
}

}  // namespace wootz
