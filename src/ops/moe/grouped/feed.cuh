// The warps that serve the grouped kernel's consumers: a planner, one for the copy engine, and two that gather.
#pragma once

#include <utility>

#include "device/cluster.cuh"
#include "ops/moe/grouped/params.cuh"

namespace wootz {

inline constexpr int kGatherWarps = 2, kGatherThreads = kGatherWarps * kWarp;

/// A note is complete once each lane's stores and its copies have come.
inline constexpr int kNoteArrivals = 2 * kWarp;

/// Within a band the tokens change fastest, so neighbouring products share their weights. If there is one too few for
/// the last pair, both blocks take the same.
template <class Product>
WOOTZ_DEVICE TileHeading heading_of(const GroupedParams& p, int wanted, int products) {
  const auto [paired, rank] = Pairing<Product>(p);
  const int product = min(wanted, products - 1);
  const int index = product / p.row_tiles, band = p.list.tiles[index].band;
  const int band_start = index - p.list.tiles[index].place;
  const unsigned within = product - band_start * p.row_tiles.value(), place = within % band;
  const TokenTile tile = p.list.tiles[band_start + place];
  const bool with_partner = paired && wanted < products && place != (rank ? 0 : band - 1);
  return {tile.matrix, tile.first, int(within / band) * (Product::kShape.rows() / 2), int16_t(tile.count),
          with_partner ? Readers::partner : (band > 1 ? Readers::band : Readers::none)};
}

/// By one warp, once the feed asks for it. Gives the first product of the block or pair. A feed asks more than a lap of
/// the ring into a tile, and so only after both blocks have read the last claim.
template <class Product>
WOOTZ_DEVICE int claim(const GroupedParams& p, uint32_t& parity) {
  const auto [paired, rank] = Pairing<Product>(p);
  const Barrier asked = p.note_ring().summed();
  asked.wait(std::exchange(parity, parity ^ 1));
  if (rank) return uniform(shared<int>(p.claim_address()));
  const int first = gridDim.x + uniform(lane_index() == 0 ? atomicAdd(p.claimed, 1 + paired) : 0);
  if (paired && lane_index() == 0) {
    cluster::send(cluster::remote(p.claim_address(), 1), bit_cast<float>(first), cluster::remote(asked.address, 1));
  }
  return first;
}

/// By one warp.
///
/// Long tiles are claimed one by one, just in time. Neighbours then start together, and find their weights in L2. Short
/// ones leave no time for that, so a block takes every so many, and each lane looks one up.
template <class Product>
WOOTZ_DEVICE void plan_tiles(const GroupedParams& p) {
  constexpr TileShape kShape = Product::kShape;
  const Ring notes = p.note_ring();
  const int lane = lane_index(), products = *p.list.count * p.row_tiles.value();
  RingCursor at;
  const int at_once = p.claimed ? 1 : kWarp, rank = Pairing<Product>(p).rank;
  uint32_t parity = 0;
#pragma unroll 1
  for (int first = blockIdx.x - rank;; first = p.claimed ? claim<Product>(p, parity) : first + kWarp * gridDim.x) {
    TileHeading own = {};
    if (const int product = first + lane * gridDim.x; lane < at_once && product < products) {
      own = heading_of<Product>(p, product + rank, products);
    }

#pragma unroll 1
    for (int i = 0; i < at_once; ++i, notes.advance(at)) {
      auto of_tile = [&](int value) { return __shfl_sync(~0U, value, i); };
      const int matrix = of_tile(own.matrix), first_row = of_tile(own.first), count = of_tile(own.count);
      const int first_pair = of_tile(own.first_pair);
      notes.drained(at.slot).wait(at.parity ^ 1);
      const SharedAddress note = notes.stage(at.slot), row_scales = note + sizeof(TileHeading);
      if (lane == i) shared<TileHeading>(note) = own;
      if (!Product::kBlockScaled && p.scales && count > 0) {
#pragma unroll 1
        for (int row = lane; row < kShape.rows(); row += kWarp) {
          copy_float(row_scales + 4 * row, p.scales.of<kShape.packed()>(matrix, first_pair + row / 2, row % 2));
        }
      }
#pragma unroll 4
      for (int token = lane; token < count; token += kWarp) {
        const int source = p.sources ? p.sources[first_row + token] : first_row + token;
        shared<NoteOf<Product>>(note).sources[token] = source;
        if (!Product::kBlockScaled && p.x_scales) {
          copy_float(row_scales + 4 * (kShape.rows() + token), p.x_scales.at(source, 0));
        }
      }
      notes.filled(at.slot).arrive();
      notes.filled(at.slot).arrive_after_copies();
      if (count == 0) return finish_copies();
    }
  }
}

/// What ends a phase of a stage's `filled` barrier.
template <class Product>
WOOTZ_DEVICE int feed_arrivals(const GroupedParams& p) {
  return 1 + (p.sources ? kGatherThreads : Product::kBlockScaled * (1 + 2 * Product::kShape.units()));
}

/// By one warp: the weights, and x unless it is gathered.
template <class Product>
WOOTZ_DEVICE void feed_boxes(const GroupedParams& p) {
  constexpr TileShape kShape = Product::kShape;
  constexpr int kBox = box_rows(kShape), kDepth = kShape.depth();
  const auto [paired, rank] = Pairing<Product>(p);
  const Ring ring{p.ring};
  RingCursor at;
#pragma unroll 1
  for (NoteReader<Product> reader(p); const int count = reader.open(); reader.close()) {
    const auto& note = reader.note();
    const int matrix = uniform(note.matrix), first = uniform(note.first), first_pair = uniform(note.first_pair);
    const int boxed = p.sources ? 0 : round_up(count, kBox);
    const auto readers = Readers(uniform(int(note.readers)));
    const Eviction eviction = readers == Readers::none ? Eviction::first : Eviction::normal;
#pragma unroll 1
    for (int chunk = 0; chunk < p.chunks; chunk += kDepth, ring.advance(at)) {
      const SharedAddress stage = ring.stage(at.slot);
      const Barrier filled = ring.filled(at.slot);
      ring.drained(at.slot).wait(at.parity ^ 1);
      if (!elect()) continue;
      if (chunk == p.claim_chunk) p.note_ring().summed().arrive_expecting(rank * sizeof(int));
      filled.arrive_expecting(kShape.weight_bytes() + kDepth * boxed * kRowBytes);
      auto place = [&](int half) { return weights_half<Product>(stage + p.form.weights_offset, half); };
      auto corner = [&](int half) { return weights_corner<Product>(p.gated, first_pair, chunk, half, matrix); };
      if (paired && readers == Readers::partner) {
        p.weights.copy_to_both(place(rank), corner(rank), filled);
      } else {
        p.weights.copy(place(0), corner(0), filled, eviction);
        if (paired) p.weights.copy(place(1), corner(1), filled, eviction);
      }
#pragma unroll 1
      for (int row = 0; row < boxed; row += kBox) {
        for (int i = 0; i < kDepth; ++i) {
          p.x_boxes.copy(stage + (i * p.form.tokens + row) * kRowBytes, {(chunk + i) * kRowBytes, first + row, 0, 0},
                         filled, Eviction::normal);
        }
      }
    }
  }
}

/// Where a lane or a thread finds the first block scale of one side of a unit of the tile's rows.
template <class Product>
WOOTZ_DEVICE const float* side_scales(const GroupedParams& p, const TileHeading& tile, int own) {
  return p.scales.of<false>(tile.matrix, tile.first_pair + own / 2 * (Product::kShape.unit_rows() / 2), own % 2);
}

/// By one warp, if x is not gathered. Its block scales are copied from the multiple of four rows before the tile.
template <class Product>
WOOTZ_DEVICE void feed_scales(const GroupedParams& p) {
  constexpr TileShape kShape = Product::kShape;
  const Ring ring{p.ring};
  const int lane = lane_index();
  RingCursor at;
#pragma unroll 1
  for (NoteReader<Product> reader(p); const int count = reader.open(); reader.close()) {
    const int first = uniform(reader.note().first), bytes = 4 * round_up(first % 4 + count, 4);
    const float* own_scales = side_scales<Product>(p, reader.note(), lane);
#pragma unroll 1
    for (int chunk = 0; chunk < p.chunks; ++chunk, ring.advance(at)) {
      const SharedAddress scales = ring.stage(at.slot) + p.form.weights_offset + kShape.weight_bytes();
      const Barrier filled = ring.filled(at.slot);
      ring.drained(at.slot).wait(at.parity ^ 1);
      reclaim_shared();
      if (lane < 2 * kShape.units()) copy_float(scales + 4 * lane, own_scales + chunk), filled.arrive_after_copies();
      __syncwarp();
      if (!elect()) continue;
      filled.arrive_expecting(bytes);
      copy_bulk(scales + kRowScaleBytes, p.x_scales.at(first & -4, chunk), bytes, filled, Eviction::normal);
    }
  }
  finish_copies();
}

/// One instruction. The compiler would keep all the products, in twice the registers.
WOOTZ_DEVICE const char* row_at(const char* first, int row, int pitch) {
  asm volatile("mad.wide.s32 %0, %1, %2, %0;" : "+l"(first) : "r"(row), "r"(pitch));
  return first;
}

/// Rows of x, a line by each eight threads, and block scales. Loads from shared memory would wait behind the tensor
/// cores', so a tile's sources are kept in registers.
template <class Product>
WOOTZ_DEVICE void feed_gathered(const GroupedParams& p, int thread) {
  constexpr TileShape kShape = Product::kShape;
  constexpr int kRowsAtOnce = kGatherThreads / 8, kRows = kShape.most_tokens() / kRowsAtOnce;
  constexpr int kScales = Product::kBlockScaled ? kShape.most_tokens() / kGatherThreads : 1;
  const Ring ring{p.ring};
  RingCursor at;
#pragma unroll 1
  for (NoteReader<Product> reader(p); const int count = reader.open(); reader.close()) {
    const auto& note = reader.note();
    int sources[kRows], scale_sources[kScales];
    for (int i = 0; i < kRows; ++i) sources[i] = note.sources[i * kRowsAtOnce + thread / 8];
    for (int i = 0; i < kScales; ++i) scale_sources[i] = note.sources[i * kGatherThreads + thread];
    const int own_rows = ceil_div(count - thread / 8, kRowsAtOnce);
    const float* own_scales = side_scales<Product>(p, note, thread);

#pragma unroll 1
    for (int chunk = 0; chunk < p.chunks; chunk += kShape.depth(), ring.advance(at)) {
      const SharedAddress stage = ring.stage(at.slot);
      ring.drained(at.slot).wait(at.parity ^ 1);
#pragma unroll
      for (int line = 0; line < kShape.depth(); ++line) {
        const int byte = (chunk + line) * kRowBytes + thread % 8 * kPieceBytes;
        const int bytes = clamp(p.x_bytes - byte, 0, kPieceBytes);
        const SharedAddress to = stage + line * p.form.tokens * kRowBytes + swizzled(thread / 8, thread % 8);
        const char* from = p.x + (bytes ? byte : 0);
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          if (i % 4 == 0 && i * kRowsAtOnce >= count) break;
          copy_async_if(i < own_rows, to + i * kRowsAtOnce * kRowBytes, row_at(from, sources[i], p.x_pitch), bytes);
        }
      }
      if constexpr (Product::kBlockScaled) {
        const SharedAddress scales = stage + p.form.weights_offset + kShape.weight_bytes() + 4 * thread;
        if (thread < 2 * kShape.units()) copy_float(scales, own_scales + chunk);
        for (int i = 0; i < kScales; ++i) {
          if (i * kGatherThreads + thread < count)
            copy_float(scales + kRowScaleBytes + 4 * i * kGatherThreads, p.x_scales.at(scale_sources[i], chunk));
        }
      }
      ring.filled(at.slot).arrive_after_copies();
    }
  }
  finish_copies();
}

}  // namespace wootz
