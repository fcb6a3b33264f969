// Fills the streaming kernel's ring without the copy engine: four warps of `cp.async`, for any card and any alignment.
#pragma once

#include "core/view.h"
#include "device/copy.cuh"
#include "ops/linear/streaming/span.cuh"

namespace wootz {

template <bool kPacked>
class AsyncFeed {
  static constexpr int kChunkBytes = chunk_bytes(kPacked);
  static constexpr int kRowPieces = kRowBytes / kPieceBytes;

  /// A row-major operand, in bytes.
  struct Rows {
    View<const char> view;
    int64_t bytes;

    explicit Rows(const Tensor& tensor) : view(bytes_of(tensor)), bytes(row_bytes(tensor)) {}
  };

 public:
  static constexpr bool kBulk = false, kParted = false;
  static constexpr int kThreads = kStripPairs * kRowPieces;
  static constexpr int kArrivals = kThreads;

  AsyncFeed(const LinearArgs& args, const Tiling&)
      : x_(args.x),
        weight_(args.weight),
        spec_(args.spec),
        aligned_(rows_aligned(kPieceBytes, args.x, args.weight) && x_.bytes % kPieceBytes == 0 &&
                 (kPacked || weight_.bytes % kPieceBytes == 0)) {}

  /// To other operands of the same shapes, so many bytes on.
  WOOTZ_DEVICE void move(int64_t x_bytes, int64_t weight_bytes) {
    x_.view.data += x_bytes, weight_.view.data += weight_bytes;
    aligned_ &= (x_bytes | weight_bytes) % kPieceBytes == 0;
  }

  template <int kXLines, bool>
  WOOTZ_DEVICE void run(const Tiling& tiling, const BlockSpan& span, int thread) const {
    const Ring ring{tiling.ring};
    const int row = thread / kRowPieces, piece = thread % kRowPieces;

    // Copies a piece of each of some lines of a source row to [lines][rows] swizzled rows, with zeros past its end.
    auto copy_lines = [&](SharedAddress to, int to_row, int rows, const Rows& from, int64_t from_row, int line,
                          int lines) {
      const char* source = from.view.row(from_row);
      int64_t at = int64_t{line} * kRowBytes + piece * kPieceBytes;
#pragma unroll 1
      for (int i = 0; i < lines; ++i, to_row += rows, at += kRowBytes) {
        const int bytes = static_cast<int>(clamp<int64_t>(from.bytes - at, 0, kPieceBytes));
        copy_piece(to + swizzled(to_row, piece), source + (bytes ? at : 0), bytes, aligned_);
      }
    };
    auto copy_weights = [&](int slot, int chunk) {
      const int chunks = span.chunks_from(chunk);
#pragma unroll 1
      for (int i = 0; i < span.strips; ++i) {
        const SharedAddress to = ring.stage(slot) + i * tiling.depth * kChunkBytes;
        const int64_t strip = span.first_strip + i;
        if constexpr (kPacked) {
          const char* from = weight_.view.data + (strip * chunks_of(spec_) + chunk) * kChunkBytes;
          for (int at = thread * kPieceBytes; at < chunks * kChunkBytes; at += kThreads * kPieceBytes) {
            copy_async(to + at, from + at);
          }
        } else {
          // Rows past n are left as they are: they only reach sums that are dropped.
          for (int side = 0; side < 2; ++side) {
            if (const int64_t source = row_of(spec_, strip * kStripPairs + row, side); source < spec_.n) {
              copy_lines(to, side * kStripPairs + row, kStripRows, weight_, source, chunk, chunks);
            }
          }
        }
      }
    };
    auto copy_x = [&](int slot, int chunk) {
#pragma unroll 1
      for (int token = row; token < span.tokens; token += kStripPairs) {
        copy_lines(ring.stage(slot) + tiling.x_offset, token, tiling.block_tokens, x_, span.first_token + token,
                   kXLines * chunk, kXLines * span.chunks_from(chunk));
      }
      if (aligned_) return ring.filled(slot).arrive_after_copies();
      finish_copies();  // Ordinary stores need an ordinary arrival.
      ring.filled(slot).arrive();
    };
    ring.fill(
        span.chunks, spec_.format != WeightFormat::plain, copy_weights, [](int) {}, copy_x);
    finish_copies();
  }

 private:
  Rows x_, weight_;
  WeightSpec spec_;
  bool aligned_;
};

}  // namespace wootz
