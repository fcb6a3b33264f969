// What the formats with a tiled layout share. Their buffer holds Tile[warp tiles][K blocks], and then any row scales.
//
// Such a format derives from `Tiled`, and gives it:
//
//   Tile                             32 rows by 64 columns, with all that decoding them needs.
//   row_scale(job, row, side)        If it has those. They are written before the tiles.
//   pack(job, tile, corner, part)    One of a tile's kParts, which can be written independently.
//   read<kSide>(values, tile, pair)  A row of a tile, as floats.
//   Decoder<kIsa>                    Both rows of a pair as the CPU's vectors. It derives from `TileDecoder`.
//   HalfLoader<T>                    Half a tile in shared memory as fragments, with the columns in order.
#pragma once

#include <array>
#include <bit>

#include "formats/format.h"

#ifdef __CUDACC__
#include "device/mma.cuh"
#endif

namespace wootz {

/// The columns of one `mma`, and how many of those a K block has.
inline constexpr int kStepColumns = 16, kSteps = kBlockK / kStepColumns;

WOOTZ_INLINE uint32_t rotate_right(uint32_t word, int bits) {
#ifdef __CUDA_ARCH__
  return __funnelshift_r(word, word, bits);  // One instruction, even where `bits` is no constant.
#else
  return std::rotr(word, bits);
#endif
}

#ifdef WOOTZ_ISA
inline simd::Words rotate_right(simd::Words words, int bits) { return words >> bits | words << (-bits & 31); }
#endif

/// (word & kMask) ^ kFlip, of which ptxas would make two instructions.
template <uint32_t kMask, uint32_t kFlip, class Word>
WOOTZ_INLINE Word mask_and_flip(Word word) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "n"(kMask), "n"(kFlip));
  return word;
#else
  return (word & kMask) ^ kFlip;
#endif
}

/// Four bits for each weight of a tile. Word t of a pair's step is for the fragment of lane 4g + t: on both sides,
/// columns 8j + 2t and the next, for j = 0 and 1.
class Plane {
 public:
  using Words = std::array<uint32_t, 4>;

  WOOTZ_INLINE Words& operator()(int pair, int step) { return words_[index_of(pair, step)]; }
  WOOTZ_INLINE const Words& operator()(int pair, int step) const { return words_[index_of(pair, step)]; }

  WOOTZ_INLINE static constexpr int offset(int pair, int step) { return index_of(pair, step) * sizeof(Words); }

#ifdef __CUDACC__
  /// A lane's address for `load_matrices`, which then gives it its word of each step.
  WOOTZ_DEVICE static int lane_offset(int half) { return offset(8 * half + lane_index() % 8, lane_index() / 8); }
#endif

 private:
  /// Steps are shuffled so that both a pair's four steps and one step of eight pairs load without bank conflicts.
  WOOTZ_INLINE static constexpr int index_of(int pair, int step) { return kSteps * pair + (step ^ (pair / 2 % 4)); }

  Words words_[kWarpTilePairs * kSteps];
};

/// TMA sees a tile as so many lines of one length, because a box is no wider than 2,048 bytes.
constexpr int lines_of_tile(int tile_bytes) { return ceil_div(tile_bytes, 2048); }

/// Where a tile begins.
struct Corner {
  int64_t pair, column;
};

/// An item is a row's scale.
template <class Format>
struct RowScalesJob : PackJob {
  using PackJob::PackJob;

  int64_t items() const { return warp_tiles_of(spec) * kWarpTileRows; }

  WOOTZ_INLINE void operator()(int64_t item) const {
    const int side = static_cast<int>(item % 2);
    const int64_t row = row_of(spec, item / 2, side);
    out_scales[item] = row < spec.n ? Format::row_scale(*this, row, side) : 0;
  }
};

/// An item is one part of a tile.
template <class Format>
struct TilesJob : PackJob {
  using PackJob::PackJob;

  int64_t items() const { return warp_tiles_of(spec) * k_blocks_of(spec) * Format::kParts; }

  WOOTZ_INLINE Corner corner_of(int64_t item) const {
    const int64_t tile = item / Format::kParts, k_blocks = ceil_div(spec.k, kBlockK);
    return {tile / k_blocks * kWarpTilePairs, tile % k_blocks * kBlockK};
  }

  WOOTZ_INLINE void operator()(int64_t item) const {
    auto& tile = reinterpret_cast<typename Format::Tile*>(out.data)[item / Format::kParts];
    Format::pack(*this, tile, corner_of(item), static_cast<int>(item % Format::kParts));
  }
};

template <class Format>
struct TileReader {
  static constexpr int kSpan = kBlockK;
  const typename Format::Tile* tiles;
  int64_t k_blocks;

  TileReader(const Tensor& weight, const Tensor&, const WeightSpec& spec)
      : tiles(data_of<const typename Format::Tile>(weight)), k_blocks(k_blocks_of(spec)) {}

  WOOTZ_INLINE void read(float* values, int64_t pair, int side, int64_t first, int64_t count) const {
    const auto* tile = tiles + pair / kWarpTilePairs * k_blocks + first / kBlockK;
    const int own = static_cast<int>(pair % kWarpTilePairs);
    for (int64_t i = 0; i < count; i += kBlockK, ++tile) {
      side ? Format::template read<1>(values + i, *tile, own) : Format::template read<0>(values + i, *tile, own);
    }
  }
};

template <class Format, class T>
class InOrderLoader;

template <class Format>
struct Tiled {
  static int64_t packed_size(const WeightSpec& spec) { return tile_bytes(spec) + 4 * row_scales(spec); }

  static void open(Tensor& weight, Tensor& scales, const WeightSpec& spec) {
    scales = Format::kInfo.row_scales ? scales_within(weight, tile_bytes(spec), row_scales(spec)) : Tensor{};
  }

  using Survey = RowScalesJob<Format>;
  using Pack = TilesJob<Format>;
  using Reader = TileReader<Format>;
  template <class T>
  using OrderedLoader = InOrderLoader<Format, T>;
  template <class T>
  using Loader = OrderedLoader<T>;

 private:
  static int64_t tile_bytes(const WeightSpec& spec) {
    return warp_tiles_of(spec) * k_blocks_of(spec) * Format::kInfo.tile_bytes;
  }
  static int64_t row_scales(const WeightSpec& spec) {
    return Format::kInfo.row_scales ? warp_tiles_of(spec) * kWarpTileRows : 0;
  }
};

#ifdef __CUDACC__
/// Both halves, by the format's `HalfLoader`, which the main loop on `wgmma` takes as it is:
///
///   HalfLoader(tile, half)           Its first tile is at this offset in a stage, and it begins with this half.
///   load(stage, halves, is_new)      So many halves on from its first, in a tile that is new or was loaded from.
///   prepare(), fragment(step, half)  Of the last that was loaded. The first does what the steps share.
template <class Format, class T>
class InOrderLoader : public LoaderTraits<Format, T> {
  using Half = typename Format::template HalfLoader<T>;

 public:
  static constexpr bool kInOrder = true;
  static constexpr float kFactor = Half::kFactor;

  WOOTZ_DEVICE InOrderLoader(SharedAddress tile, SharedAddress)
      : first_(loaded({0, 0}, tile, 0)), second_(loaded(first_, tile, 1)) {
    first_.prepare(), second_.prepare();
  }

  WOOTZ_DEVICE void fragments(uint4 (&a)[2], int half, int slice) const {
    for (int i = 0; i < 2; ++i) a[i] = (half ? second_ : first_).fragment(2 * slice + i, half);
  }

 private:
  WOOTZ_DEVICE static Half loaded(Half loader, SharedAddress tile, int half) {
    return loader.load(tile, half, /*is_new=*/half == 0), loader;
  }

  Half first_, second_;
};
#endif

#ifdef WOOTZ_ISA
/// A span is as many steps as a vector holds of a `Plane`.
template <Isa, class Tile>
class TileDecoder {
 public:
  static constexpr int kSpanBytes = ceil_div<int>(sizeof(Tile) * kSpanColumns, kWarpTileRows* kBlockK);

  TileDecoder(const LinearArgs& args, int64_t pair)
      : pair_(static_cast<uint64_t>(pair) % kWarpTilePairs),
        tiles_(data_of<const Tile>(args.weight) + pair / kWarpTilePairs * ceil_div(args.spec.k, kBlockK)) {}

 protected:
  const Tile& tile_at(uint64_t column) const { return tiles_[column / kBlockK]; }

  /// The step of the vector that is so many columns into a span.
  static int step_at(uint64_t column, int further = 0) {
    return column / kSpanColumns % (kBlockK / kSpanColumns) * kSpanSteps + further / kStepColumns;
  }

  /// The span's words, with their steps in order.
  simd::Words words_of(const Plane& plane, uint64_t column) const {
    return simd::load_near(&plane, Plane::offset(pair_, step_at(column)) / 16 * 4U, simd::iota());
  }

  /// `field(j, side)` has two values in each word.
  template <class Field>
  static NarrowSpan in_order(Field field) {
    return {simd::zip<4>(field(0, 0), field(1, 0)), simd::zip<4>(field(0, 1), field(1, 1))};
  }

  /// `scaled(values, side, step)` finishes a vector of them.
  template <class T, class Scaled>
  static Span upcast(uint64_t column, const NarrowSpan& codes, Scaled scaled) {
    return span_of([&](int side, int first) {
      const int i = first / simd::kLanes;
      return scaled(simd::upcast_bits<T>(simd::half_of(codes[side][i / 2], i % 2)), side, step_at(column, first));
    });
  }

  unsigned pair_;

 private:
  static constexpr int kSpanSteps = kSpanColumns / kStepColumns;

  const Tile* tiles_;
};
#endif

}  // namespace wootz
