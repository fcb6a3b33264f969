#pragma once

#include "device/ring.cuh"
#include "ops/linear/streaming/tiling.h"

namespace wootz {

/// A block's part of the product.
struct BlockSpan {
  int first_token, tokens;
  int first_strip, strips;
  ChunkRange chunks;

  /// How many are in the stage that starts with this one.
  WOOTZ_DEVICE int chunks_from(int chunk) const { return min(chunks.step, chunks.end - chunk); }
};

}  // namespace wootz
