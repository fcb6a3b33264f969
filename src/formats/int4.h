// INT4: a weight is (code - zero) * scale, with a scale for each group of a row, and a zero point or else 8.
//
// A masked code is a 16-bit float as it stands: in bfloat16 a subnormal, and in float16 the mantissa of 1,024. So 8
// weights take 13 instructions, and are rounded once, as their producers round them. 8 times a scale is exact, so
// without zero points bfloat16 takes 9. A pair's second side keeps the high half of each byte, and its row scale undoes
// that factor of 16.
//
// Scales are float16 times a power of two for the row, so that one copy serves both dtypes. Those over 2^28 times
// smaller than their row's largest lose bits, and beside float16 activations those over 2^21 times.
#pragma once

#include "formats/tiled.h"

namespace wootz {

template <int kGroups, bool kZeros>
struct Int4Tile {
  Plane codes;  ///< Each half of a word has a column: a byte for each j, with side 0 in its low bits.
  uint32_t scales[kWarpTilePairs][kGroups];
};

template <int kGroups>
struct Int4Tile<kGroups, true> : Int4Tile<kGroups, false> {
  uint8_t zeros[kWarpTilePairs][kGroups];
};

/// Tiles have a scale for each kGroup columns. That of a longer group is repeated.
template <int kGroup, bool kZeros>
struct Int4 : Tiled<Int4<kGroup, kZeros>> {
  static constexpr int kGroups = kBlockK / kGroup, kGroupSteps = kGroup / kStepColumns;
  using Tile = Int4Tile<kGroups, kZeros>;

  static constexpr FormatInfo kInfo{
      .bits = 4, .mainloop = MainloopKind::dequantize, .tile_bytes = sizeof(Tile), .tiled = true, .row_scales = true};

  static bool describes(const WeightSpec& spec) {
    const int group = spec.group % kBlockK ? kBlockK / 2 : kBlockK;
    return spec.format == WeightFormat::int4 && group == kGroup && (spec.zero_points != 0) == kZeros;
  }

  static void check(const Check& check, const PackArgs& args) {
    const int64_t n = args.spec.n, groups = args.spec.group ? ceil_div(args.spec.k, args.spec.group) : 1;
    check.tensor("codes", args.codes, DType::uint8, {n, ceil_div(args.spec.k, 2)});
    check.tensor("scales", args.scales, kFloats, {n, groups});
    if (kZeros) check.tensor("zeros", args.zeros, DType::uint8, {n, groups});
  }

  WOOTZ_INLINE static float row_scale(const PackJob& job, int64_t row, int side) {
    float largest = 0x1p-100f;
    for (int64_t column = 0; column < job.spec.k; column += kGroup) {
      largest = fmaxf(largest, fabsf(scale_at(job, row, column)));
    }
    return bit_cast<float>(bit_cast<uint32_t>(largest) & 0x7F800000) / (kLargest * side_factor(side));
  }

  /// A part is one group of a pair.
  static constexpr int kParts = kWarpTilePairs * kGroups;

  WOOTZ_INLINE static void pack(const PackJob& job, Tile& tile, Corner corner, int part) {
    const int pair = part / kGroups, group = part % kGroups;
    const int64_t first = corner.column + group * kGroup;
    Plane::Words words[kGroupSteps] = {};
    uint32_t scales = 0;
    [[maybe_unused]] uint32_t zeros = 0;
    for (int side = 0; side < 2 && first < job.spec.k; ++side) {
      const int64_t row = row_of(job.spec, corner.pair + pair, side);
      if (row >= job.spec.n) continue;
      const float unit = job.out_scales[2 * (corner.pair + pair) + side] * side_factor(side);
      scales |= uint32_t{Float16(scale_at(job, row, first) / unit).bits} << 16 * side;
      if constexpr (kZeros) zeros |= (job.zeros.row(row)[group_of(job.spec, first)] & 15) << 4 * side;
      for (int i = 0; i < kGroup / 2 && first + 2 * i < job.spec.k; ++i) {
        const uint32_t both = job.codes.row(row)[first / 2 + i];
        words[i / 8][i % 4] |= ((both & 15) | both >> 4 << 16) << (i / 4 % 2 * 8 + 4 * side);
      }
    }
    for (int step = 0; step < kGroupSteps; ++step) tile.codes(pair, group * kGroupSteps + step) = words[step];
    tile.scales[pair][group] = scales;
    if constexpr (kZeros) tile.zeros[pair][group] = zeros;
  }

  template <int kSide>
  WOOTZ_INLINE static void read(float* values, const Tile& tile, int pair) {
    for (int step = 0; step < kSteps; ++step, values += kStepColumns) {
      int zero = 8;
      if constexpr (kZeros) zero = tile.zeros[pair][step / kGroupSteps] >> 4 * kSide & 15;
      const float scale = scale_of(tile.scales[pair][step / kGroupSteps], kSide) * side_factor(kSide);
      const auto columns = bit_cast<std::array<uint16_t, 8>>(tile.codes(pair, step));
      for (int i = 0; i < 8; ++i) values[i] = float((columns[i] >> 4 * kSide & 15) - zero) * scale;
      for (int i = 0; i < 8; ++i) values[8 + i] = float((columns[i] >> (8 + 4 * kSide) & 15) - zero) * scale;
    }
  }

  template <Isa>
  class Decoder;
  template <class T>
  class HalfLoader;

 private:
  /// A row's largest scale is from this to twice this.
  static constexpr float kLargest = 0x1p14f;

  WOOTZ_INLINE static constexpr float side_factor(int side) { return side ? 16 : 1; }

  WOOTZ_INLINE static float scale_of(uint32_t scales, int side) {
    return float(bit_cast<Float16>(static_cast<uint16_t>(scales >> 16 * side)));
  }

  WOOTZ_INLINE static int64_t group_of(const WeightSpec& spec, int64_t column) {
    return spec.group ? column / spec.group : 0;
  }

  WOOTZ_INLINE static float scale_at(const PackJob& job, int64_t row, int64_t column) {
    return Floats(job.scales.row(row), job.scales_dtype)[group_of(job.spec, column)];
  }
};

#ifdef __CUDACC__
template <int kGroup, bool kZeros>
template <class T>
class Int4<kGroup, kZeros>::HalfLoader {
 public:
  /// In float16, scales are times 2^-7, lest weights overflow. In bfloat16 they are times 2^112, and codes times
  /// 2^-133.
  static constexpr float kFactor = kIsFloat16<T> ? 0x1p7f : 0x1p21f;

  WOOTZ_DEVICE HalfLoader(int tile, int half)
      : codes_at_(tile + Plane::lane_offset(half)),
        scales_at_(tile + sizeof(Plane) + (8 * half + lane_index() / 4) * sizeof(Scales)),
        zeros_at_(tile + sizeof(Int4Tile<kGroups, false>) + (8 * half + lane_index() / 4) * sizeof(Zeros)) {}

  WOOTZ_DEVICE void load(SharedAddress stage, int halves, bool) {
    codes_ = bit_cast<Plane::Words>(load_matrices(stage + codes_at_ + Plane::offset(8 * halves, 0)));
    scales_ = shared<Scales>(stage + scales_at_ + 8 * halves * sizeof(Scales));
    zeros_ = kZeros ? shared<Zeros>(stage + zeros_at_ + 8 * halves * sizeof(Zeros)) : 0x8888;
  }

  WOOTZ_DEVICE static void prepare() {}

  WOOTZ_DEVICE uint4 fragment(int step, int) const {
    const int group = step / kGroupSteps;
    const auto stored = static_cast<uint32_t>(scales_ >> 32 * group);
    const uint32_t scales = kIsFloat16<T>
                                ? scale_pair<T, 0>(stored, 0x2000)
                                : scale_pair<T, 0>(make_pair<T>(scale_of(stored, 0), scale_of(stored, 1)), 0x7780);
    const uint32_t zeros = as_floats<0x00F0000F>(__byte_perm(zeros_, 0, group * 0x1111)), word = codes_[step];
    return {weights<0>(word, zeros, scales), weights<1>(word, zeros, scales), weights<0>(word >> 8, zeros, scales),
            weights<1>(word >> 8, zeros, scales)};
  }

 private:
  using Scales = std::conditional_t<kGroups == 1, uint32_t, uint64_t>;
  using Zeros = std::conditional_t<kGroups == 1, uint8_t, uint16_t>;

  template <uint32_t kMask>
  WOOTZ_DEVICE static uint32_t as_floats(uint32_t word) {
    return kIsFloat16<T> ? mask_and_flip<kMask, 0x64006400>(word) : word & kMask;
  }

  template <int kSide>
  WOOTZ_DEVICE static uint32_t weights(uint32_t word, uint32_t zeros, uint32_t scales) {
    const uint32_t codes = as_floats<0x000F000F << 4 * kSide>(word);
    if constexpr (kZeros || kIsFloat16<T>) {
      return scale_pair<T, kSide>(subtract_from_pair<T, kSide>(codes, zeros), scales);
    } else {
      const uint32_t offsets = fma_pair(zeros | kPairSigns, scales, kPairSigns);
      return fma_pair(codes, repeated<kSide>(scales), repeated<kSide>(offsets));
    }
  }

  const int codes_at_, scales_at_, zeros_at_;
  Plane::Words codes_;
  Scales scales_;
  uint32_t zeros_;
};
#endif

#ifdef WOOTZ_ISA
template <int kGroup, bool kZeros>
template <Isa kIsa>
class Int4<kGroup, kZeros>::Decoder : public TileDecoder<kIsa, Tile> {
 public:
  using TileDecoder<kIsa, Tile>::TileDecoder;

  /// A masked code is a subnormal float16, and so 2^24 times smaller. Nothing is rounded.
  Span operator()(int64_t column) const {
    using simd::Halves, simd::Vector;
    const Tile& tile = this->tile_at(column);
    const simd::Words codes = this->words_of(tile.codes, column);
    return this->template upcast<Float16>(
        column, this->in_order([&](int j, int side) { return codes >> 8 * j & 0x000F000F << 4 * side; }),
        [&](Vector values, int side, int step) {
          const int group = step / kGroupSteps;
          int zeros = 0x88;
          if constexpr (kZeros) zeros = tile.zeros[this->pair_][group];
          const auto bits = static_cast<uint16_t>(tile.scales[this->pair_][group] >> 16 * side);
          const Vector scale = simd::upcast_bits<Float16>(Halves{} + bits);
          return simd::fma(values, scale * 0x1p24f, scale * -float(zeros & 15 << 4 * side));
        });
  }
};
#endif

}  // namespace wootz
