// The warps that serve the grouped kernel's consumers: a planner, and three that fill the ring.
#pragma once

#include "ops/moe/grouped/params.cuh"

namespace wootz {

inline constexpr int kFeedWarps = 3, kFeedThreads = kFeedWarps * kWarp;

/// A note is complete once each lane's stores and its copies have come.
inline constexpr int kNoteArrivals = 2 * kWarp;

/// By one warp. A block takes every so many products of a tile of tokens and a tile of rows. Within a band the tokens
/// change fastest, so that blocks read the same weights at the same time.
template <class Product>
WOOTZ_DEVICE void plan_tiles(const GroupedParams& p) {
  constexpr TileShape kShape = Product::kShape;
  const Ring notes = p.note_ring();
  const int lane = lane_index(), products = *p.list.count * p.row_tiles.value();
  RingCursor at;
#pragma unroll 1
  for (int first = blockIdx.x;; first += kWarp * gridDim.x) {
    // Each lane looks one up.
    int4 own = {};
    if (const int product = first + lane * gridDim.x; product < products) {
      const int index = product / p.row_tiles, band = p.list.tiles[index].band;
      const int band_start = index - p.list.tiles[index].place, within = product - band_start * p.row_tiles.value();
      const TokenTile tile = p.list.tiles[band_start + unsigned(within) % band];
      own = {tile.matrix, tile.first, tile.count, int(unsigned(within) / band) * (kShape.rows() / 2)};
    }

#pragma unroll 1
    for (int i = 0; i < kWarp; ++i, notes.advance(at)) {
      auto of_tile = [&](int value) { return __shfl_sync(~0U, value, i); };
      const int matrix = of_tile(own.x), first_row = of_tile(own.y), count = of_tile(own.z),
                first_pair = of_tile(own.w);
      notes.drained(at.slot).wait(at.parity ^ 1);
      const SharedAddress note = notes.stage(at.slot);
      if (lane == i) shared<int4>(note) = own;
      if (!Product::kBlockScaled && p.scales && count > 0) {
#pragma unroll 1
        for (int row = lane; row < kShape.rows(); row += kWarp) {
          copy_float(note + offsetof(NoteOf<Product>, row_scales) + 4 * row,
                     p.scales.of<kShape.packed()>(matrix, first_pair + row / 2, row % 2));
        }
      }
#pragma unroll 2
      for (int token = lane; token < round_up(count, 4); token += kWarp) {
        const int row = first_row + min(token, count - 1), source = p.sources ? p.sources[row] : row;
        shared<NoteOf<Product>>(note).sources[token] = source;
        if (!Product::kBlockScaled && p.x_scales) {
          copy_float(note + offsetof(NoteOf<Product>, token_scales) + 4 * token, p.x_scales.at(source, 0));
        }
      }
      notes.filled(at.slot).arrive();
      notes.filled(at.slot).arrive_after_copies();
      if (count == 0) return finish_copies();
    }
  }
}

/// Whether the feed's threads copy anything themselves.
template <class Product>
WOOTZ_DEVICE bool feeds_by_threads(const GroupedParams& p) {
  return Product::kBlockScaled || p.sources;
}

/// Each eight threads copy a line of four neighbouring tokens.
template <class Note>
WOOTZ_DEVICE void gather_rows(const GroupedParams& p, const Note& note, int count, SharedAddress stage, int chunk,
                              int thread) {
  const int byte = chunk * kRowBytes + thread % 8 * kPieceBytes, bytes = clamp(p.x_bytes - byte, 0, kPieceBytes);
  const char* from = p.x.data + (bytes ? byte : 0);
  SharedAddress to = stage + swizzled(thread / 8 * 4, thread % 8);
#pragma unroll 1
  for (int token = thread / 8 * 4; token < count; token += kFeedThreads / 2, to += kFeedThreads / 2 * kRowBytes) {
    const auto sources = bit_cast<std::array<int, 4>>(reinterpret_cast<const int4&>(note.sources[token]));
#pragma unroll
    for (int i = 0; i < 4; ++i)
      copy_async((to ^ i * kPieceBytes) + i * kRowBytes, from + sources[i] * p.x.strides[0], bytes);
  }
}

template <class Product>
WOOTZ_DEVICE void feed_tiles(const GroupedParams& p, int warp) {
  constexpr TileShape kShape = Product::kShape;
  constexpr int kBox = box_rows(kShape);
  const Ring ring{p.ring};
  const int thread = warp * kWarp + lane_index();
  RingCursor at;
#pragma unroll 1
  for (NoteReader<Product> reader(p); const int count = reader.open(); reader.close()) {
    if (warp > 0 && !feeds_by_threads<Product>(p)) continue;
    const auto& note = reader.note();
    // The last two threads bring the scales of the weights' two sides.
    const float* side_scales = p.scales.of<false>(note.matrix, note.first_pair, thread % 2);
#pragma unroll 1
    for (int chunk = 0; chunk < p.chunks; ++chunk, ring.advance(at)) {
      const SharedAddress stage = ring.stage(at.slot), weights = stage + p.form.weights_offset;
      const Barrier filled = ring.filled(at.slot);
      ring.drained(at.slot).wait(at.parity ^ 1);
      if (warp == 0 && elect()) {
        const int boxed = p.sources ? 0 : round_up(count, kBox);
        filled.arrive_expecting(kShape.weight_bytes() + boxed * kRowBytes);
        p.weights.copy(weights, weights_corner<kShape.packed()>(p.gated, note.first_pair, chunk, note.matrix), filled,
                       count + kBox <= p.form.tokens || p.form.tokens == kBox ? Eviction::first : Eviction::normal);
#pragma unroll 1
        for (int row = 0; row < boxed; row += kBox) {
          p.x_boxes.copy(stage + row * kRowBytes, {chunk * kRowBytes, note.first + row, 0, 0}, filled,
                         Eviction::normal);
        }
      }
      if (p.sources) gather_rows(p, note, count, stage, chunk, thread);
      if constexpr (Product::kBlockScaled) {
        const SharedAddress scales = weights + kShape.weight_bytes();
        if (thread >= kFeedThreads - 2) copy_float(scales + thread % 2 * 4, side_scales + chunk);
#pragma unroll 1
        for (int token = thread; token < count; token += kFeedThreads) {
          copy_float(scales + kRowScaleBytes + 4 * token, p.x_scales.at(note.sources[token], chunk));
        }
      }
      if (feeds_by_threads<Product>(p)) filled.arrive_after_copies();
      __syncwarp();
    }
  }
  finish_copies();
}

}  // namespace wootz
