// Fills the streaming kernel's ring through the copy engine: one thread, and one instruction for x and for each strip.
#pragma once

#include "device/bulk_copy.cuh"
#include "ops/linear/streaming.cuh"

namespace wootz {

/// Packed chunks, which lie in memory as they will in the stage.
class PackedSource {
 public:
  PackedSource(const LinearArgs& args, const Tiling&)
      : chunks_(data_of<const nvfp4::Chunk>(args.weight)), strip_chunks_(chunks_of(args.spec)) {}

  WOOTZ_DEVICE static int chunks_copied(int wanted, int) { return wanted; }

  WOOTZ_DEVICE void copy(SharedAddress to, int strip, int chunk, int chunks, Barrier filled, Eviction eviction) const {
    copy_bulk(to, chunks_ + strip * strip_chunks_ + chunk, chunks * sizeof(nvfp4::Chunk), filled, eviction);
  }

  WOOTZ_DEVICE void prefetch(int strip, int chunk, int chunks, Eviction eviction) const {
    prefetch_to_l2(chunks_ + strip * strip_chunks_ + chunk, chunks * sizeof(nvfp4::Chunk), eviction);
  }

 private:
  const nvfp4::Chunk* chunks_;
  int64_t strip_chunks_;
};

/// Row-major 16-bit weights, seen as [chunks][sides][pairs][64].
class DenseSource {
 public:
  DenseSource(const LinearArgs& args, const Tiling& tiling)
      : map_(args.weight.data, {{args.spec.n / 2, (args.spec.gated ? 1 : 2) * args.weight.strides[0], kStripPairs},
                                {2, row_of(args.spec, 0, 1) * args.weight.strides[0], 2},
                                {chunks_of(args.spec), kChunkColumns, tiling.depth}}) {}

  WOOTZ_DEVICE static int chunks_copied(int, int depth) { return depth; }

  WOOTZ_DEVICE void copy(SharedAddress to, int strip, int chunk, int, Barrier filled, Eviction eviction) const {
    map_.copy(to, {strip * kStripPairs, 0, chunk}, filled, eviction);
  }

  WOOTZ_DEVICE void prefetch(int, int, int, Eviction) const {}

 private:
  TensorMap map_;
};

template <bool kQuantized>
class BulkFeed {
  using Source = std::conditional_t<kQuantized, PackedSource, DenseSource>;
  static constexpr int kChunkBytes = chunk_bytes(kQuantized);

 public:
  static constexpr bool kBulk = true;
  static constexpr int kThreads = kWarp;
  static constexpr int kArrivals = 1;

  BulkFeed(const LinearArgs& args, const Tiling& tiling)
      : x_(args.x.data, {{args.x.shape[0], args.x.strides[0], tiling.block_tokens},
                         {chunks_of(args.spec), kChunkColumns, tiling.depth},
                         {1, 0, 1}}),
        weights_(args, tiling),
        eviction_(args.x.shape[0] > tiling.block_tokens ? Eviction::normal : Eviction::first),
        at_rest_(args.spec.format != WeightFormat::plain) {}

  WOOTZ_DEVICE void run(const Ring& ring, const BlockSpan& span, int) const {
    const Tiling& tiling = ring.tiling;
    auto copy_weights = [&](int slot, int chunk) {
      const int chunks = Source::chunks_copied(min(tiling.depth, span.end_chunk - chunk), tiling.depth);
      ring.filled(slot).arrive_expecting(span.strips * chunks * kChunkBytes +
                                         tiling.depth * tiling.block_tokens * kRowBytes);
#pragma unroll 1
      for (int strip = 0; strip < span.strips; ++strip) {
        weights_.copy(ring.stage(slot) + strip * tiling.depth * kChunkBytes, span.first_strip + strip, chunk, chunks,
                      ring.filled(slot), eviction_);
      }
    };
    auto prefetch = [&](int chunk) {
      x_.prefetch();
      const int chunks = min(tiling.l2_stages * tiling.depth, span.end_chunk - chunk);
#pragma unroll 1
      for (int strip = 0; strip < span.strips && chunks > 0; ++strip)
        weights_.prefetch(span.first_strip + strip, chunk, chunks, eviction_);
    };
    auto copy_x = [&](int slot, int chunk) {
      x_.copy(ring.stage(slot) + tiling.x_offset, {span.first_token, chunk, 0}, ring.filled(slot), Eviction::normal);
    };
    if (elect()) ring.fill(span, at_rest_, copy_weights, prefetch, copy_x);
    __syncwarp();
  }

 private:
  TensorMap x_;
  Source weights_;
  Eviction eviction_;
  bool at_rest_;
};

}  // namespace wootz
