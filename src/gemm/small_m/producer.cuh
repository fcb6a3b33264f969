// The warps that fill the small-M GEMM's pipeline: with TMA or with `cp.async`, and beside either, with scales.
#pragma once

#include "device/pipeline.cuh"
#include "gemm/row_tiles.cuh"
#include "gemm/small_m/config.h"
#include "gemm/warp_mma.cuh"

namespace wootz {

/// A block's part of the GEMM.
struct BlockSpan {
  int first_token, tokens;
  int first_warp_tile, warp_tiles;
  int rank;  ///< In its cluster.
  KRange k_blocks;

  /// How many are in the stage that starts with this one.
  WOOTZ_DEVICE int k_blocks_from(int k_block) const { return min(k_blocks.step, k_blocks.end - k_block); }
};

// By TMA: one instruction for x and for each warp tile.
//
// Stages of 4-bit weights are small, and the producer shares its warp scheduler with warps that dequantise, so its
// instructions can be the bound. The whole warp therefore walks the pipeline, which keeps all addresses in uniform
// registers.

/// Tiles, which lie in memory as they will in the stage.
template <int kTileBytes>
class TiledSource {
  using Tile = char[kTileBytes];

 public:
  static constexpr bool kFixedSplits = false;

  TiledSource(const LinearArgs& args, const SmallMConfig&)
      : tiles_(data_of<const Tile>(args.weight)), k_blocks_(k_blocks_of(args.spec)) {}

  WOOTZ_DEVICE static int k_blocks_copied(int wanted, int) { return wanted; }

  WOOTZ_DEVICE void copy(SharedAddress to, int pitch, const BlockSpan& span, int k_block, Barrier full,
                         Eviction eviction) const {
    const Tile* from = tiles_ + span.first_warp_tile * k_blocks_ + k_block;
    const int bytes = span.k_blocks_from(k_block) * kTileBytes;
#pragma unroll
    for (int warp_tile = 0; warp_tile < kMaxConsumers && warp_tile < span.warp_tiles;
         ++warp_tile, to += pitch, from += k_blocks_) {
      copy_bulk(to, from, bytes, full, eviction);
    }
  }

  WOOTZ_DEVICE void prefetch(const BlockSpan&, int warp_tile, KRange range, Eviction eviction) const {
    prefetch_to_l2(tiles_ + warp_tile * k_blocks_ + range.first, (range.end - range.first) * kTileBytes, eviction);
  }

 private:
  const Tile* tiles_;
  int64_t k_blocks_;
};

/// Tiles for warps that each have a split of K, seen as [warp tiles][splits][lines].
template <int kTileBytes>
class SplitKSource {
  static constexpr int kTileLines = lines_of_tile(kTileBytes), kLineBytes = kTileBytes / kTileLines;

 public:
  static constexpr bool kFixedSplits = true;

  SplitKSource(const LinearArgs& args, const SmallMConfig& config)
      : SplitKSource(args, config, int64_t{config.split_k_blocks} * kTileLines) {}

  WOOTZ_DEVICE static int k_blocks_copied(int, int depth) { return depth; }

  /// A block's K blocks are counted in the order of its stages. Gives the K block within each split, and the first
  /// split.
  WOOTZ_DEVICE int2 place_of(const BlockSpan& span, int k_block) const {
    return {(k_block - span.k_blocks.first) >> shift_, span.rank << shift_};
  }

  WOOTZ_DEVICE void copy(SharedAddress to, int pitch, const BlockSpan& span, int k_block, Barrier full,
                         Eviction eviction) const {
#pragma unroll
    for (int warp_tile = 0; warp_tile < kMaxConsumers && warp_tile < span.warp_tiles; ++warp_tile, to += pitch) {
      descriptor_.copy(to, corner_of(span, span.first_warp_tile + warp_tile, k_block), full, eviction);
    }
  }

  WOOTZ_DEVICE void prefetch(const BlockSpan& span, int warp_tile, KRange range, Eviction eviction) const {
#pragma unroll 1
    for (int k_block = range.first; k_block < range.end; k_block += range.step) {
      descriptor_.prefetch_to_l2(corner_of(span, warp_tile, k_block), eviction);
    }
  }

 private:
  SplitKSource(const LinearArgs& args, const SmallMConfig& config, int64_t lines)
      : descriptor_(args.weight.data, kLineBytes,
                    {{lines, kLineBytes, config.depth / config.k_warps * kTileLines},
                     {config.cluster * config.k_warps, lines * kLineBytes, config.k_warps},
                     {warp_tiles_of(args.spec), k_blocks_of(args.spec) * int64_t{kTileBytes}}},
                    /*swizzle=*/false, kLineBytes),
        shift_(std::countr_zero(static_cast<unsigned>(config.k_warps))) {}

  WOOTZ_DEVICE int4 corner_of(const BlockSpan& span, int warp_tile, int k_block) const {
    const int2 place = place_of(span, k_block);
    return {0, place.x * kTileLines, place.y, warp_tile};
  }

  TmaDescriptor descriptor_;
  int shift_;
};

/// Row-major weights.
class RowSource {
 public:
  static constexpr bool kFixedSplits = false;

  RowSource(const LinearArgs& args, const SmallMConfig& config)
      : descriptor_(describe_tiles(args.weight, args.spec, config.depth)) {}

  WOOTZ_DEVICE static int k_blocks_copied(int, int depth) { return depth; }

  WOOTZ_DEVICE void copy(SharedAddress to, int pitch, const BlockSpan& span, int k_block, Barrier full,
                         Eviction eviction) const {
#pragma unroll 1
    for (int warp_tile = 0; warp_tile < span.warp_tiles; ++warp_tile, to += pitch) {
      descriptor_.copy(to, {0, (span.first_warp_tile + warp_tile) * kWarpTilePairs, 0, k_block}, full, eviction);
    }
  }

  WOOTZ_DEVICE void prefetch(const BlockSpan&, int warp_tile, KRange range, Eviction eviction) const {
#pragma unroll 1
    for (int k_block = range.first; k_block < range.end; k_block += range.step) {
      descriptor_.prefetch_to_l2({0, warp_tile * kWarpTilePairs, 0, k_block}, eviction);
    }
  }

 private:
  TmaDescriptor descriptor_;
};

template <class Loader, class Source>
class TmaProducer {
  static constexpr int kTileBytes = Loader::kTileBytes;

 public:
  static constexpr bool kTma = true, kFixedSplits = Source::kFixedSplits;
  static constexpr int kThreads = kWarp;
  static constexpr int kArrivals = 1;

  TmaProducer(const LinearArgs& args, const SmallMConfig& config)
      : x_(describe_x(args, config)),
        weights_(args, config),
        eviction_(args.x.shape[0] > config.block_tokens ? Eviction::normal : Eviction::first),
        prefetchable_(is_prefetchable(args.spec)) {}

  template <bool kCopiesX, class Cta>
  WOOTZ_DEVICE void run(Cta cta, const SmallMConfig& config, const BlockSpan& span, int) const {
    const Pipeline pipeline{config.pipeline, uniform(cta.shared_memory())};
    auto copy_weights = [&](int slot, int k_block) {
      if (span.k_blocks.releases_at(k_block, config.release_k_blocks)) cta.release();
      const int k_blocks = Source::k_blocks_copied(span.k_blocks_from(k_block), config.depth);
      if (!elect()) return;
      pipeline.full(slot).arrive_expecting(span.warp_tiles * k_blocks * kTileBytes + config.scales_offset -
                                           config.x_offset);
      weights_.copy(pipeline.stage(slot), config.warp_tile_pitch, span, k_block, pipeline.full(slot), eviction_);
    };
    auto prefetch = [&](int k_block) {
      if (!elect()) return;
      if (kCopiesX) x_.prefetch();
      const KRange next{k_block, min(k_block + config.l2_stages * config.depth, span.k_blocks.end), config.depth};
#pragma unroll 1
      for (int warp_tile = 0; prefetchable_ && warp_tile < span.warp_tiles && next.first < next.end; ++warp_tile) {
        weights_.prefetch(span, span.first_warp_tile + warp_tile, next, eviction_);
      }
    };
    auto copy_x = [&](int slot, int k_block) {
      if (!kCopiesX || !elect()) return;
      int2 place = {Loader::kXLines * k_block, 0};
      if constexpr (kFixedSplits) place = weights_.place_of(span, k_block);
      x_.copy(pipeline.stage(slot) + config.x_offset, {0, span.first_token, place.x, place.y}, pipeline.full(slot),
              Eviction::normal);
    };
    pipeline.fill</*kReclaims=*/true>(cta, span.k_blocks, prefetchable_, copy_weights, prefetch, copy_x);
    __syncwarp();
  }

 private:
  /// As [splits][lines][tokens][128 bytes].
  static TmaDescriptor describe_x(const LinearArgs& args, const SmallMConfig& config) {
    const int ways = kFixedSplits ? config.k_warps : 1, splits = kFixedSplits ? ways * config.cluster : 1;
    const int64_t lines = k_blocks_of(args.spec) * x_lines_of(args.spec) / splits;
    return {args.x.data,
            kRowBytes,
            {{args.x.shape[0], row_pitch(args.x), config.block_tokens},
             {lines, kRowBytes, config.depth * x_lines_of(args.spec) / ways},
             {splits, lines * kRowBytes, ways}}};
  }

  TmaDescriptor x_;
  Source weights_;
  Eviction eviction_;
  bool prefetchable_;
};

/// Four warps of `cp.async`, for any card and any alignment.
template <class Loader>
class CpAsyncProducer {
  static constexpr bool kTiled = Loader::kTiled;
  static constexpr int kTileBytes = Loader::kTileBytes;
  static constexpr int kRowVectors = kRowBytes / kVectorBytes;

  /// A row-major operand, in bytes.
  struct Rows {
    View<const char> view;
    int64_t bytes;

    explicit Rows(const Tensor& tensor) : view(bytes_of(tensor)), bytes(row_bytes(tensor)) {}
  };

 public:
  static constexpr bool kTma = false, kFixedSplits = false;
  static constexpr int kThreads = kWarpTilePairs * kRowVectors;
  static constexpr int kArrivals = kThreads;

  CpAsyncProducer(const LinearArgs& args, const SmallMConfig&)
      : x_(args.x),
        weight_(args.weight),
        spec_(args.spec),
        aligned_(rows_aligned(kVectorBytes, args.x, args.weight) && x_.bytes % kVectorBytes == 0 &&
                 (kTiled || weight_.bytes % kVectorBytes == 0)) {}

  /// To other operands of the same shapes, so many bytes on.
  WOOTZ_DEVICE void move(int64_t x_bytes, int64_t weight_bytes) {
    x_.view.data += x_bytes, weight_.view.data += weight_bytes;
    aligned_ &= (x_bytes | weight_bytes) % kVectorBytes == 0;
  }

  template <bool, class Cta>
  WOOTZ_DEVICE void run(Cta cta, const SmallMConfig& config, const BlockSpan& span, int thread) const {
    const Pipeline pipeline{config.pipeline, cta.shared_memory()};
    const int row = thread / kRowVectors, vector = thread % kRowVectors;

    // Copies a vector of each of some lines of a source row to [lines][rows] swizzled rows, with zeros past its end.
    auto copy_lines = [&](SharedAddress to, int to_row, int rows, const Rows& from, int64_t from_row, int line,
                          int lines) {
      const char* source = from.view.row(from_row);
      int64_t at = int64_t{line} * kRowBytes + vector * kVectorBytes;
#pragma unroll 1
      for (int i = 0; i < lines; ++i, to_row += rows, at += kRowBytes) {
        const int bytes = static_cast<int>(clamp<int64_t>(from.bytes - at, 0, kVectorBytes));
        copy_vector(to + swizzled(to_row, vector), source + (bytes ? at : 0), bytes, aligned_);
      }
    };
    auto copy_weights = [&](int slot, int k_block) {
      const int k_blocks = span.k_blocks_from(k_block);
#pragma unroll 1
      for (int i = 0; i < span.warp_tiles; ++i) {
        const SharedAddress to = pipeline.stage(slot) + i * config.warp_tile_pitch;
        const int64_t warp_tile = span.first_warp_tile + i;
        if constexpr (kTiled) {
          const char* from =
              weight_.view.data + (warp_tile * ceil_div(spec_.k, Loader::kBlockK) + k_block) * kTileBytes;
          for (int at = thread * kVectorBytes; at < k_blocks * kTileBytes; at += kThreads * kVectorBytes) {
            copy_async(to + at, from + at);
          }
        } else {
          // Rows past n are left as they are: they only reach results that are dropped.
          for (int side = 0; side < 2; ++side) {
            if (const int64_t source = row_of(spec_, warp_tile * kWarpTilePairs + row, side); source < spec_.n) {
              copy_lines(to, side * kWarpTilePairs + row, kWarpTileRows, weight_, source, k_block, k_blocks);
            }
          }
        }
      }
    };
    auto copy_x = [&](int slot, int k_block) {
#pragma unroll 1
      for (int token = row; token < span.tokens; token += kWarpTilePairs) {
        copy_lines(pipeline.stage(slot) + config.x_offset, token, config.block_tokens, x_, span.first_token + token,
                   Loader::kXLines * k_block, Loader::kXLines * span.k_blocks_from(k_block));
      }
      if (aligned_) return pipeline.full(slot).arrive_after_copies();
      finish_copies();  // Ordinary stores need an ordinary arrival.
      pipeline.full(slot).arrive();
    };
    pipeline.fill(
        cta, span.k_blocks, is_prefetchable(spec_), copy_weights, [](int) {}, copy_x);
    finish_copies();
  }

 private:
  Rows x_, weight_;
  WeightSpec spec_;
  bool aligned_;
};

// The warp that brings the main loop's scales, beside either other producer.

/// Within a stage: float[row_warps][depth][32] for the weight's rows, by pairs, then float[depth][tokens] for x.
/// Groups' scales are [row_warps][depth][kGroupScaleBytes] instead.
template <class Loader>
struct StagedScales {
  const SmallMConfig& config;

  WOOTZ_DEVICE int of_weight(int warp_tile, int k_block, int row) const {
    return config.scales_offset + ((warp_tile * config.depth + k_block) * kWarpTileRows + row) * sizeof(float);
  }

  WOOTZ_DEVICE int of_groups(int warp_tile, int k_block) const {
    return config.scales_offset + (warp_tile * config.depth + k_block) * Loader::kGroupScaleBytes;
  }

  WOOTZ_DEVICE int of_x(int k_block, int token) const {
    return of_weight(config.row_warps, 0, k_block * round_up(config.block_tokens, kTileTokens) + token);
  }
};

template <class Loader, class Cta>
WOOTZ_DEVICE void load_scales(Cta cta, const BlockScales& scales, const WeightSpec& spec, const SmallMConfig& config,
                              const BlockSpan& span) {
  constexpr bool kOfGroups = Loader::kGroupScales;
  const Pipeline pipeline{config.pipeline, cta.shared_memory()};
  const StagedScales<Loader> staged{config};
  const int lane = lane_index();
  auto copy_weights = [&](int slot, int k_block) {
#pragma unroll 1
    for (int warp_tile = 0; warp_tile < span.warp_tiles; ++warp_tile) {
      const int64_t row = row_of(spec, (span.first_warp_tile + warp_tile) * kWarpTilePairs + lane / 2, lane % 2);
      const int own = min(row, spec.n - 1), words = swizzled_scales::words_of(spec);
      const float* from = kOfGroups ? swizzled_scales::of_row(scales.weight.data, spec, own) : scales.of_row(own);
#pragma unroll 1
      for (int i = 0; i < span.k_blocks_from(k_block); ++i) {
        kOfGroups ? copy_group_scales(pipeline.stage(slot) + staged.of_groups(warp_tile, i), from, k_block + i, words)
                  : copy_float(pipeline.stage(slot) + staged.of_weight(warp_tile, i, lane), from + k_block + i);
      }
    }
  };
  auto copy_x = [&](int slot, int k_block) {
#pragma unroll 1
    for (int token = lane % kTileTokens; !kOfGroups && scales.x && token < span.tokens; token += kTileTokens) {
#pragma unroll 1
      for (int i = lane / kTileTokens; i < span.k_blocks_from(k_block); i += kWarp / kTileTokens) {
        copy_float(pipeline.stage(slot) + staged.of_x(i, token), scales.x.at(span.first_token + token, k_block + i));
      }
    }
    pipeline.full(slot).arrive_after_copies();
  };
  pipeline.fill(
      cta, span.k_blocks, true, copy_weights, [](int) {}, copy_x);
  finish_copies();
}

}  // namespace wootz
