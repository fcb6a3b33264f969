// NVFP4 for 16-bit activations: E2M1 codes, an E4M3 scale for each step of a row, and a float32 one for the row.
#pragma once

#include "formats/e2m1.h"

namespace wootz {

struct Nvfp4 : Tiled<Nvfp4> {
  struct Tile {
    Plane codes;
    /// [pair % 8][step] has four scales, one for each side of the pairs in each half (pair / 8).
    uint32_t scales[8][kSteps];
  };
  static_assert(sizeof(Tile) == kWarpTileRows * kBlockK * 9 / 16 && kNvfp4Group == kStepColumns);

  static constexpr FormatInfo kInfo{
      .bits = 4, .mainloop = MainloopKind::dequantize, .tile_bytes = sizeof(Tile), .tiled = true, .row_scales = true};

  static bool describes(const WeightSpec& spec) {
    return spec.format == WeightFormat::nvfp4 && spec.activations != Precision::nvfp4;
  }

  static void check(const Check& check, const PackArgs& args) {
    const int64_t n = args.spec.n, groups = ceil_div(args.spec.k, kNvfp4Group);
    check.tensor("codes", args.codes, DType::uint8, {n, groups * kNvfp4Group / 2});
    check.tensor("scales", args.scales, DType::float8_e4m3, {n, groups});
    check.tensor("row_scales", args.row_scales, DType::float32, {n});
  }

  WOOTZ_INLINE static float row_scale(const PackJob& job, int64_t row, int) { return job.row_scales[row]; }

  /// A part is one step of the two pairs that share a word of scales.
  static constexpr int kParts = 8 * kSteps;

  WOOTZ_INLINE static void pack(const PackJob& job, Tile& tile, Corner corner, int part) {
    const int first_pair = part / kSteps, step = part % kSteps;
    const int64_t column = corner.column + step * kStepColumns, columns = job.spec.k - column;
    uint32_t scale_word = 0;
    for (int half = 0; half < 2; ++half) {
      Plane::Words words = {};
      for (int side = 0; side < 2 && columns > 0; ++side) {
        const int64_t row = row_of(job.spec, corner.pair + 8 * half + first_pair, side);
        const float scale = row < job.spec.n ? float(bit_cast<E4M3>(job.scales.row(row)[column / kNvfp4Group])) : 0;
        if (scale == 0) continue;
        scale_word |= encode_scale(fabsf(scale), half, side);
        e2m1::encode_step(words, job.codes.row(row) + column / 2, columns, side, scale < 0);
      }
      tile.codes(8 * half + first_pair, step) = words;
    }
    tile.scales[first_pair][step] = scale_word;
  }

  template <int kSide>
  WOOTZ_INLINE static void read(float* values, const Tile& tile, int pair) {
    e2m1::read<kSide>(values, tile.codes, pair, [&](int step) {
      const uint32_t scales = decode_scales<BFloat16>(tile.scales[pair % 8][step], pair / 8);
      return float(bit_cast<BFloat16>(static_cast<uint16_t>(scales >> 16 * kSide))) * 0x1p-119f;
    });
  }

#ifdef WOOTZ_ISA
  template <Isa kIsa>
  using Decoder = e2m1::Decoder<kIsa, Nvfp4>;
  static constexpr float kScaleFactor = 0x1p-119f;

  static simd::Words scales_of(const Tile& tile, unsigned pair, simd::Words steps) {
    return decode_scales<BFloat16>(simd::load_near(tile.scales, pair % 8 * kSteps, steps), pair / 8);
  }
#endif

  template <class T>
  class Loader;
  template <class T>
  class HalfLoader;

 private:
  /// A fragment is a weight divided by this. Any less, and the largest scales would overflow.
  static constexpr float kScale = 128;

  /// A scale's magnitude is kept as bits 14-7 of the float16 that is 128 times as large. That makes subnormal scales
  /// normal, so all decode by a rotation and a mask. Its sign, or its being zero, is moved into the codes.
  WOOTZ_INLINE static uint32_t encode_scale(float magnitude, int half, int side) {
    const uint32_t byte = Float16(magnitude * kScale).bits >> 7 & 0xFF;
    return rotate_right(byte << (16 * side + 8 * half), 28);
  }

  /// The scales of both sides in a half, as two T that also undo the codes' factor, up to kScale.
  template <class T, class Word>
  WOOTZ_INLINE static Word decode_scales(Word word, int half) {
    if constexpr (std::is_same_v<T, Float16>) {
      return rotate_right(word, (8 * half - 3) & 31) & 0x7F807F80;
    } else {
      return mask_and_flip<0x0FF00FF0, 0x70007000>(rotate_right(word, 8 * half));
    }
  }
};

#ifdef __CUDACC__
/// A lane takes a whole step of its pairs, and so has a quarter of the scales to decode.
template <class T>
class Nvfp4::Loader : public LoaderTraits<Nvfp4, T> {
 public:
  static constexpr float kFactor = kScale;

  WOOTZ_DEVICE Loader(SharedAddress tile, SharedAddress) {
    const int own = Plane::offset(lane_index() / 4, lane_index() % 4);
    for (int half = 0; half < 2; ++half) codes_[half] = shared<uint4>(tile + own + Plane::offset(8 * half, 0));
    scales_ = shared<uint32_t>(tile + offsetof(Tile, scales) + lane_index() * 4);
  }

  WOOTZ_DEVICE void fragments(uint4 (&a)[2], int half, int slice) const {
    const uint32_t scales = decode_scales<T>(scales_, half);
    auto first = [&](uint32_t word) { return e2m1::scaled_field<T, 0>(word, slice, scales); };
    auto second = [&](uint32_t word) { return e2m1::scaled_field<T, 1>(word, slice, scales); };
    const uint4 words = codes_[half];
    a[0] = {first(words.x), second(words.x), first(words.y), second(words.y)};
    a[1] = {first(words.z), second(words.z), first(words.w), second(words.w)};
  }

 private:
  uint4 codes_[2];
  uint32_t scales_;
};

template <class T>
class Nvfp4::HalfLoader {
 public:
  static constexpr float kFactor = kScale;

  WOOTZ_DEVICE HalfLoader(int tile, int half)
      : codes_at_(tile + Plane::lane_offset(half)), scales_at_(tile + offsetof(Tile, scales) + lane_index() / 4 * 16) {}

  WOOTZ_DEVICE void load(SharedAddress stage, int halves, bool is_new) {
    codes_ = bit_cast<Plane::Words>(load_matrices(stage + codes_at_ + Plane::offset(8 * halves, 0)));
    if (is_new) scales_ = bit_cast<Plane::Words>(uint4(shared<uint4>(stage + scales_at_)));
  }

  WOOTZ_DEVICE static void prepare() {}

  WOOTZ_DEVICE uint4 fragment(int step, int half) const {
    return e2m1::fragment<T>(codes_[step], decode_scales<T>(scales_[step], half));
  }

 private:
  const int codes_at_, scales_at_;
  Plane::Words codes_, scales_;
};
#endif

}  // namespace wootz
