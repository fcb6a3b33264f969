// How TMA brings the tiles of a row-major weight, as the loaders on `mma.sync` read them.
#pragma once

#include "device/tma.cuh"
#include "formats/format.h"

namespace wootz {

/// Seen as [K blocks][sides][pairs][128 bytes]. A box is `depth` tiles of one warp tile. The pairs may run on through
/// `more_pairs` of a stack that `weight` is the first of.
inline TmaDescriptor describe_tiles(const Tensor& weight, const WeightSpec& spec, int depth, int64_t more_pairs = 0) {
  return {weight.data,
          kRowBytes,
          {{spec.n / 2 + more_pairs, (spec.gated ? 1 : 2) * row_pitch(weight), kWarpTilePairs},
           {2, row_of(spec, 0, 1) * row_pitch(weight), 2},
           {k_blocks_of(spec), kRowBytes, depth}}};
}

}  // namespace wootz
