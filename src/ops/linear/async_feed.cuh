// Fills the streaming kernel's ring without the copy engine: four warps of `cp.async`, for any card and any alignment.
#pragma once

#include "device/copy.cuh"
#include "ops/linear/streaming.cuh"

namespace wootz {

template <bool kQuantized>
class AsyncFeed {
  static constexpr int kChunkBytes = chunk_bytes(kQuantized);
  static constexpr int kRowPieces = kRowBytes / kPieceBytes;

 public:
  static constexpr bool kBulk = false;
  static constexpr int kThreads = kStripPairs * kRowPieces;
  static constexpr int kArrivals = kThreads;

  AsyncFeed(const LinearArgs& args, const Tiling&)
      : x_(args.x), weight_(args.weight), spec_(args.spec), aligned_(rows_aligned(kPieceBytes, args.x, args.weight)) {}

  WOOTZ_DEVICE void run(const Ring& ring, const BlockSpan& span, int thread) const {
    const Tiling& tiling = ring.tiling;
    const int row = thread / kRowPieces, piece = thread % kRowPieces;
    auto chunks_from = [&](int chunk) { return min(tiling.depth, span.end_chunk - chunk); };

    auto copy_weights = [&](int slot, int chunk) {
#pragma unroll 1
      for (int i = 0; i < span.strips; ++i) {
        const SharedAddress to = ring.stage(slot) + i * tiling.depth * kChunkBytes;
        const int64_t strip = span.first_strip + i;
        if constexpr (kQuantized) {
          const char* from =
              reinterpret_cast<const char*>(weight_.data) + (strip * chunks_of(spec_) + chunk) * kChunkBytes;
          for (int at = thread * kPieceBytes; at < chunks_from(chunk) * kChunkBytes; at += kThreads * kPieceBytes) {
            copy_async(to + at, from + at);
          }
        } else {
          // Rows past n are left as they are: they only reach sums that are dropped.
          for (int side = 0; side < 2; ++side) {
            if (const int64_t source = row_of(spec_, strip * kStripPairs + row, side); source < spec_.n) {
              copy_row(to, side * kStripPairs + row, 2 * kStripPairs, piece, weight_.row(source), chunk,
                       chunks_from(chunk));
            }
          }
        }
      }
    };
    auto copy_x = [&](int slot, int chunk) {
#pragma unroll 1
      for (int token = row; token < span.tokens; token += kStripPairs) {
        copy_row(ring.stage(slot) + tiling.x_offset, token, tiling.block_tokens, piece,
                 x_.row(span.first_token + token), chunk, chunks_from(chunk));
      }
      if (aligned_) return ring.filled(slot).arrive_after_copies();
      finish_copies();  // Ordinary stores need an ordinary arrival.
      ring.filled(slot).arrive();
    };
    ring.fill(
        span, spec_.format != WeightFormat::plain, copy_weights, [](int) {}, copy_x);
    finish_copies();
  }

 private:
  /// Copies a piece of each of `chunks` chunks of a row to [chunks][rows] swizzled rows, with zeros past column k.
  WOOTZ_DEVICE void copy_row(SharedAddress to, int row, int rows, int piece, const uint16_t* from, int chunk,
                             int chunks) const {
    int column = chunk * kChunkColumns + piece * kPieceBytes / 2;
#pragma unroll 1
    for (int i = 0; i < chunks; ++i, row += rows, column += kChunkColumns) {
      const int bytes = 2 * clamp(static_cast<int>(spec_.k) - column, 0, kPieceBytes / 2);
      copy_piece(to + swizzled(row, piece), from + (bytes ? column : 0), bytes, aligned_);
    }
  }

  View<const uint16_t> x_, weight_;
  WeightSpec spec_;
  bool aligned_;
};

}  // namespace wootz
