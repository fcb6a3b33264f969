// MXFP4: E2M1 codes, with a power of two for each 32 of a row.
//
// The row's largest power becomes its float32 scale, and a tile has how far each group's lies below that. So scales may
// be beyond the range of float16, though that drops groups that are over 2^29 times smaller than their row's largest.
#pragma once

#include "formats/e2m1.h"

namespace wootz {

struct Mxfp4 : Tiled<Mxfp4> {
  static constexpr int kGroup = 32, kGroupSteps = kGroup / kStepColumns;

  struct Tile {
    Plane codes;
    uint32_t scales[kWarpTilePairs];  ///< A byte for each side of each group.
  };
  static_assert(sizeof(Tile) == kWarpTileRows * kBlockK * 17 / 32);

  static constexpr FormatInfo kInfo{
      .bits = 4, .mainloop = MainloopKind::dequantize, .tile_bytes = sizeof(Tile), .tiled = true, .row_scales = true};

  static bool describes(const WeightSpec& spec) { return spec.format == WeightFormat::mxfp4; }

  static void check(const Check& check, const PackArgs& args) {
    check.tensor("codes", args.codes, DType::uint8, {args.spec.n, ceil_div(args.spec.k, 2)});
    check.tensor("scales", args.scales, DType::uint8, {args.spec.n, ceil_div(args.spec.k, kGroup)});
  }

  WOOTZ_INLINE static float row_scale(const PackJob& job, int64_t row, int) {
    uint32_t largest = 1;  // That of the least normal float.
    for (int64_t group = 0; group * kGroup < job.spec.k; ++group) {
      largest = std::max<uint32_t>(largest, job.scales.row(row)[group]);
    }
    return bit_cast<float>(largest << 23);
  }

  /// A part is a pair.
  static constexpr int kParts = kWarpTilePairs;

  WOOTZ_INLINE static void pack(const PackJob& job, Tile& tile, Corner corner, int pair) {
    uint32_t scale_word = 0;
    for (int step = 0; step < kSteps; ++step) {
      const int64_t column = corner.column + step * kStepColumns, columns = job.spec.k - column;
      Plane::Words words = {};
      for (int side = 0; side < 2 && columns > 0; ++side) {
        const int64_t row = row_of(job.spec, corner.pair + pair, side);
        if (row >= job.spec.n) continue;
        const int largest = static_cast<int>(bit_cast<uint32_t>(job.out_scales[2 * (corner.pair + pair) + side]) >> 23);
        const uint32_t exponent = std::max(kTop - largest + job.scales.row(row)[column / kGroup], 0);
        scale_word |= rotate_right(exponent << (16 * side + 7), -8 * (step / kGroupSteps) & 31);
        e2m1::encode_step(words, job.codes.row(row) + column / 2, columns, side, /*negate=*/false);
      }
      tile.codes(pair, step) = words;
    }
    tile.scales[pair] = scale_word;
  }

  template <int kSide>
  WOOTZ_INLINE static void read(float* values, const Tile& tile, int pair) {
    e2m1::read<kSide>(values, tile.codes, pair, [&](int step) {
      const uint32_t scales = decode_scales(tile.scales[pair], step / kGroupSteps);
      return float(bit_cast<BFloat16>(static_cast<uint16_t>(scales >> 16 * kSide))) * 0x1p-64f * 0x1p-63f;
    });
  }

#ifdef WOOTZ_ISA
  template <Isa kIsa>
  using Decoder = e2m1::Decoder<kIsa, Mxfp4>;
  static constexpr float kScaleFactor = 0x1p-127f;

  static simd::Words scales_of(const Tile& tile, unsigned pair, simd::Words steps) {
    const simd::Words word = simd::Words{} + tile.scales[pair];
    return steps < kGroupSteps ? decode_scales(word, 0) : decode_scales(word, 1);
  }
#endif

  template <class T>
  class HalfLoader;

 private:
  /// The biased exponent of a row's largest scale: bfloat16's greatest, to undo the codes' factor.
  static constexpr int kTop = 254;

  /// Of both sides, as bfloat16.
  template <class Word>
  WOOTZ_INLINE static Word decode_scales(Word word, int group) {
    return rotate_right(word, 8 * group) & 0x7F807F80;
  }
};

#ifdef __CUDACC__
template <class T>
class Mxfp4::HalfLoader {
 public:
  static constexpr float kFactor = 0.5;

  WOOTZ_DEVICE HalfLoader(int tile, int half)
      : codes_at_(tile + Plane::lane_offset(half)),
        scales_at_(tile + offsetof(Tile, scales) + 4 * (8 * half + lane_index() / 4)) {}

  WOOTZ_DEVICE void load(SharedAddress stage, int halves, bool) {
    codes_ = bit_cast<Plane::Words>(load_matrices(stage + codes_at_ + Plane::offset(8 * halves, 0)));
    scales_ = shared<uint32_t>(stage + scales_at_ + 4 * 8 * halves);
  }

  WOOTZ_DEVICE static void prepare() {}

  WOOTZ_DEVICE uint4 fragment(int step, int) const {
    const uint32_t scales = decode_scales(scales_, step / kGroupSteps);
    // float16 has the top 31 of those exponents.
    return e2m1::fragment<T>(codes_[step], kIsFloat16<T> ? (max_pair(scales, 0x70007000) - 0x70007000) << 3 : scales);
  }

 private:
  const int codes_at_, scales_at_;
  Plane::Words codes_;
  uint32_t scales_;
};
#endif

}  // namespace wootz
