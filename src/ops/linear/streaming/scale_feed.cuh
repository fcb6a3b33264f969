// The warp that brings a block-scaled product's scales into the streaming kernel's ring, beside either other feed.
#pragma once

#include "device/copy.cuh"
#include "ops/linear/scales.h"
#include "ops/linear/streaming/span.cuh"

namespace wootz {

/// Within a stage: float[row_warps][depth][32] for the weight's rows, by pairs, then float[depth][tokens] for x.
struct StagedScales {
  const Tiling& tiling;

  WOOTZ_DEVICE int of_weight(int strip, int chunk, int row) const {
    return tiling.scales_offset + ((strip * tiling.depth + chunk) * kStripRows + row) * sizeof(float);
  }

  WOOTZ_DEVICE int of_x(int chunk, int token) const {
    return of_weight(tiling.row_warps, 0, chunk * round_up(tiling.block_tokens, kTileTokens) + token);
  }
};

WOOTZ_DEVICE void feed_scales(const BlockScales& scales, const WeightSpec& spec, const Tiling& tiling,
                              const BlockSpan& span) {
  const Ring ring{tiling.ring};
  const StagedScales staged{tiling};
  const int lane = lane_index();
  auto copy_weights = [&](int slot, int chunk) {
#pragma unroll 1
    for (int strip = 0; strip < span.strips; ++strip) {
      const int64_t row = row_of(spec, (span.first_strip + strip) * kStripPairs + lane / 2, lane % 2);
      const float* from = scales.of_row(min(row, spec.n - 1)) + chunk;
#pragma unroll 1
      for (int i = 0; i < span.chunks_from(chunk); ++i) {
        copy_float(ring.stage(slot) + staged.of_weight(strip, i, lane), from + i);
      }
    }
  };
  auto copy_x = [&](int slot, int chunk) {
#pragma unroll 1
    for (int token = lane % kTileTokens; scales.x && token < span.tokens; token += kTileTokens) {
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
