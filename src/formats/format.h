// What kernels know of a weight format. Each format is a struct in a header of its own, and is listed in formats.h:
//
//   kInfo, describes(spec)  Its traits, and whether a spec is of this format.
//   check(...)              Of its tensors. A private layout checks `PackArgs`, and has `packed_size` and `open`.
//   Survey, Pack            The jobs that write a private layout, in that order. The first is optional.
//   Reader                  `read` gives whole kSpans of a row as floats, without its row scale.
//   Decoder<kIsa>           Optional: the same by the CPU's vectors, for both rows of a pair.
//   Loader<T>               A tile in shared memory as fragments of `mma.sync`, for activations of type T.
//   OrderedLoader<T>        Optional: the same with the columns in order, which gives the bits of `wgmma`.
//   HalfLoader<T>           For the main loop that dequantises. tiled.h makes most of the others from it.
//
// Every GEMM cuts a weight alike: rows into pairs (a gate row with its value row, or else neighbours), pairs into warp
// tiles of 16, and columns into K blocks. A tile is one K block of one warp tile.
#pragma once

#include "core/check.h"
#include "core/isa.h"
#include "core/view.h"
#include "wootz/linear.h"

#ifdef WOOTZ_ISA
#include "core/simd_dots.h"
#endif

namespace wootz {

inline constexpr int kWarpTilePairs = 16, kWarpTileRows = 2 * kWarpTilePairs;

/// A K block is so many bytes of a row-major weight's row: one line of TMA's swizzle.
inline constexpr int kRowBytes = 128;

/// The columns of a K block. That of FP8 is also what a block scale covers.
inline constexpr int kBlockK = 64, kFp8BlockK = 128;

/// The main loops on `wgmma`.
enum class MainloopKind { none, dense, fp8, dequantize };

struct FormatInfo {
  int bits;
  MainloopKind mainloop;
  Precision precision = Precision::unquantized;  ///< What its activations may have, besides 16 bits.
  DType dtype = DType::none;                     ///< The only 16 bits that they may have, if not both.
  int block_k = kBlockK;
  int tile_bytes = kWarpTileRows * kRowBytes;
  /// Whether it lies as [warp tiles][K blocks] tiles, with any row scales by pairs. Otherwise it is row-major.
  bool tiled = false;
  bool row_scales = false;    ///< A float32 for each row, which the epilogue applies.
  bool block_scales = false;  ///< A float32 for each K block of some rows, which the main loop applies.
  int group_scale_bytes = 0;  ///< Of a tile, if its groups' scales lie apart from it, `swizzled_scales`.

  /// Whether tensor cores can take its codes as they are, in 8 bits, and their sums are promoted to float32.
  constexpr bool promotes() const { return mainloop == MainloopKind::fp8; }
  /// Whether its tiles are so small that dequantising them takes a good part of the time to read them.
  constexpr bool small_tiles() const { return tiled && bits == 4; }
  /// Whether its tiles are so large that unpacking one takes registers from the sums.
  constexpr bool large_tiles() const { return tiled && !small_tiles(); }
  constexpr bool has_group_scales() const { return group_scale_bytes > 0; }
  constexpr bool scales_in_mainloop() const { return block_scales || has_group_scales(); }
};

/// Of a spec that has been checked.
const FormatInfo& info_of(const WeightSpec& spec);

/// Whether it has an encoding of its own, even one that loses nothing.
inline bool is_quantized(const WeightSpec& spec) { return info_of(spec).bits < 16; }

/// Whether a kernel may load the weight before its PDL wait.
WOOTZ_INLINE bool is_prefetchable(const WeightSpec& spec) { return spec.format != WeightFormat::plain; }

/// The row of the weight that is on `side` (0 or 1) of a pair. It is n or more in padding.
WOOTZ_INLINE int64_t row_of(const WeightSpec& spec, int64_t pair, int side) {
  if (!spec.gated) return 2 * pair + side;
  return pair < spec.n / 2 ? pair + side * (spec.n / 2) : spec.n;
}

/// The same, but padding stands for the last row.
inline int64_t nearest_row(const WeightSpec& spec, int64_t pair, int side) {
  return std::min(row_of(spec, pair, side), spec.n - 1);
}

WOOTZ_INLINE int64_t warp_tiles_of(const WeightSpec& spec) { return ceil_div(spec.n, kWarpTileRows); }

inline int64_t k_blocks_of(const WeightSpec& spec) { return ceil_div(spec.k, info_of(spec).block_k); }

/// The lines of kRowBytes that a token has in a K block: several where 16-bit activations meet narrower rows.
inline int x_lines_of(const WeightSpec& spec) {
  return spec.activations == Precision::fp8 ? 1 : info_of(spec).block_k / kBlockK;
}

/// The float32 scales that begin at `offset` in a packed buffer, or in each of a stack of them.
inline Tensor scales_within(Tensor packed, int64_t offset, int64_t count) {
  packed.data = data_of<char>(packed) + offset, packed.dtype = DType::float32;
  packed.shape[packed.dims - 1] = count;
  if (packed.dims > 1) packed.strides[0] /= int64_t{sizeof(float)};
  return packed;
}

/// What every `Pack` is given: `out` and `out_scales` are as `open` shows the buffer. It is a job (core/parallel.h).
struct PackJob {
  View<uint8_t> out;
  float* out_scales;
  View<const uint8_t> codes, scales, zeros;  ///< Their strides count bytes.
  DType scales_dtype;
  const float* row_scales;
  int32_t* misfit;
  WeightSpec spec;

  PackJob(const Tensor& out, const Tensor& out_scales, const PackArgs& args)
      : out(out),
        out_scales(data_of<float>(out_scales)),
        codes(bytes_of(args.codes)),
        scales(bytes_of(args.scales)),
        zeros(args.zeros),
        scales_dtype(args.scales.dtype),
        row_scales(data_of<const float>(args.row_scales)),
        misfit(data_of<int32_t>(args.misfit)),
        spec(args.spec) {}
};

/// What every `Loader` tells a kernel. It is made from the addresses of a tile and of any group scales, and
/// `fragments(a, half, slice)` gives the A operands of 8 of the tile's pairs, whose sides are rows g and g + 8, for a
/// slice of its columns. A row-major tile lies as 32 swizzled rows: all first sides, then all second sides.
template <class Format, class T>
struct LoaderTraits {
  using Operand = T;
  static constexpr FormatInfo kInfo = Format::kInfo;
  static constexpr bool kTiled = kInfo.tiled, kSmallTiles = kInfo.small_tiles(), kFp8 = kInfo.promotes();
  static constexpr bool kRowScales = kInfo.row_scales, kGroupScales = kInfo.has_group_scales();
  static constexpr int kBlockK = kInfo.block_k, kTileBytes = kInfo.tile_bytes,
                       kGroupScaleBytes = kInfo.group_scale_bytes;
  static constexpr int kXLines = kBlockK * sizeof(T) / kRowBytes;

  /// Whether each instruction takes the next columns, as `wgmma` does, and in 16 bits gives the same sums. Otherwise K
  /// is permuted so that lane 4g + t has the t-th quarter of the columns, which is one NVFP4 scale group.
  static constexpr bool kInOrder = false;
  static constexpr float kFactor = 1;  ///< Of the accumulators, to undo one that the fragments have.
};

#ifdef WOOTZ_ISA
/// A `Decoder` is made from `LinearArgs` and a pair, and `decoder(column)` gives four vectors of each side from there
/// on. Padding is finite. If bfloat16 holds every value exactly, `decoder.narrow(column)` gives them in that type.
/// kSpanBytes is what it reads for each side.
using Span = std::array<std::array<simd::Vector, 4>, 2>;
using NarrowSpan = std::array<std::array<simd::Words, 2>, 2>;
inline constexpr int kSpanColumns = 4 * simd::kLanes;
static_assert(kBlockK % kSpanColumns == 0);

/// Of the vectors `of(side, first column)`.
template <class Of>
Span span_of(Of of) {
  Span span;
  simd::unrolled<8>([&](auto i) { span[i / 4][i % 4] = of(i / 4, i % 4 * simd::kLanes); });
  return span;
}

/// For a format without one of its own.
template <Isa, class Format>
class ReadingDecoder {
 public:
  static constexpr int kSpanBytes = kSpanColumns * Format::kInfo.bits / 8;

  ReadingDecoder(const LinearArgs& args, int64_t pair)
      : reader_(args.weight, args.weight_scales, args.spec), spec_(args.spec), pair_(pair) {}

  Span operator()(int64_t column) const {
    static_assert(Format::Reader::kSpan == 1);
    float values[2][kSpanColumns] = {};
    for (int side = 0; side < 2 && row_of(spec_, pair_, side) < spec_.n; ++side) {
      reader_.read(values[side], pair_, side, column, std::min<int64_t>(kSpanColumns, spec_.k - column));
    }
    return bit_cast<Span>(values);
  }

 private:
  typename Format::Reader reader_;
  const WeightSpec& spec_;
  int64_t pair_;
};
#endif

}  // namespace wootz
