// NVFP4 for 16-bit activations, interleaved so that 8 weights become `mma` fragments in 12 instructions.
//
// The buffer holds Tile[warp tiles][K blocks], padded with zeros, and then a float32 scale for each row.
#pragma once

#include <array>
#include <bit>

#include "formats/format.h"

#ifdef __CUDACC__
#include "device/mma.cuh"
#endif

namespace wootz {

struct Nvfp4 {
  struct Tile {
    /// [pair][place_of(pair, group)][i] has four fields. Field 2 * j + side holds the group's columns 8j + 2i and the
    /// next.
    uint32_t codes[kWarpTilePairs][4][4];
    /// [pair % 8][group] has four scales, one for each side of the pairs in each half (pair / 8).
    uint32_t scales[8][4];
  };
  static_assert(sizeof(Tile) == kWarpTileRows * kBlockK * 9 / 16);

  static constexpr FormatInfo kInfo{
      .bits = 4, .mainloop = MainloopKind::dequantize, .tile_bytes = sizeof(Tile), .tiled = true, .row_scales = true};

  static bool describes(const WeightSpec& spec) {
    return spec.format == WeightFormat::nvfp4 && spec.activations != Precision::nvfp4;
  }

  static int64_t packed_size(const WeightSpec& spec) {
    return warp_tiles_of(spec) * (k_blocks_of(spec) * kInfo.tile_bytes + kWarpTileRows * int64_t{sizeof(float)});
  }

  static void open(Tensor& weight, Tensor& scales, const WeightSpec& spec) {
    const int64_t warp_tiles = warp_tiles_of(spec);
    scales = scales_within(weight, warp_tiles * k_blocks_of(spec) * kInfo.tile_bytes, warp_tiles * kWarpTileRows);
  }

  static void check(const Check& check, const PackArgs& args) {
    const int64_t n = args.spec.n, groups = ceil_div(args.spec.k, kNvfp4Group);
    check.tensor("codes", args.codes, DType::uint8, {n, groups * kNvfp4Group / 2});
    check.tensor("scales", args.scales, DType::float8_e4m3, {n, groups});
    check.tensor("row_scales", args.row_scales, DType::float32, {n});
  }

  struct Pack;
  struct Reader;
  template <class T>
  class Loader;
  template <class T>
  class OrderedLoader;
  template <class T>
  class WgmmaLoader;

 private:
  /// A fragment is a weight divided by this. Any less, and the largest scales would overflow.
  static constexpr float kScale = 128;

  /// Groups are shuffled so that both a pair's four groups and one group of eight pairs load without bank conflicts.
  WOOTZ_INLINE static constexpr int place_of(int pair, int group) { return group ^ (pair / 2 % 4); }

  WOOTZ_INLINE static constexpr int codes_offset(int pair, int group) {
    return (4 * pair + place_of(pair, group)) * 16;
  }

  WOOTZ_INLINE static uint32_t rotate_right(uint32_t word, int bits) {
#ifdef __CUDA_ARCH__
    return __funnelshift_r(word, word, bits);  // One instruction, even where `bits` is no constant.
#else
    return std::rotr(word, bits);
#endif
  }

  /// (word & kMask) | kSet, of which ptxas would make two instructions.
  template <uint32_t kMask, uint32_t kSet>
  WOOTZ_INLINE static uint32_t mask_and_set(uint32_t word) {
#ifdef __CUDA_ARCH__
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "n"(kMask), "n"(kSet));
    return word;
#else
    return (word & kMask) | kSet;
#endif
  }

  /// A field as two bfloat16: an E2M1 code with its sign at bit 15 and the rest at bits 8-6 is its value times 2^-126.
  ///
  /// Three fields keep that pattern and need only rotating. The fourth has the bits left over (4, 3, 1 and 0), which
  /// one multiplication moves into place without a carry.
  WOOTZ_INLINE static uint32_t decode_field(uint32_t word, int field) {
    constexpr uint32_t kPattern = 0x81C081C0;
    return (field < 3 ? rotate_right(word, 3 * field) : (word & 0x001B001B) * 0x1084) & kPattern;
  }

  /// The bits of a word whose `field` has these two codes.
  WOOTZ_INLINE static uint32_t encode_field(uint32_t even, uint32_t odd, int field) {
    const uint32_t codes = even | odd << 16;
    if (field == 3) return (codes & 0x80008) | (codes & 0x10001) << 4 | (codes & 0x60006) >> 1;
    return rotate_right((codes & 0x80008) << 12 | (codes & 0x70007) << 6, -3 * field & 31);
  }

  /// A scale's magnitude is kept as bits 14-7 of the float16 that is 128 times as large. That makes subnormal scales
  /// normal, so all decode by a rotation and a mask. Its sign, or its being zero, is moved into the codes.
  WOOTZ_INLINE static uint32_t encode_scale(float magnitude, int half, int side) {
    const uint32_t byte = Float16(magnitude * kScale).bits >> 7 & 0xFF;
    return rotate_right(byte << (16 * side + 8 * half), 28);
  }

  /// The scales of both sides in a half, as two T that also undo `decode_field`'s factor, up to kScale.
  template <class T>
  WOOTZ_INLINE static uint32_t decode_scales(uint32_t word, int half) {
    if constexpr (std::is_same_v<T, Float16>) {
      return rotate_right(word, (8 * half - 3) & 31) & 0x7F807F80;
    } else {
      return mask_and_set<0x0FF00FF0, 0x70007000>(rotate_right(word, 8 * half));
    }
  }

#ifdef __CUDACC__
  /// Two weights. `scales` is from `decode_scales`.
  template <class T, int kSide>
  WOOTZ_DEVICE static uint32_t scaled_field(uint32_t word, int j, uint32_t scales) {
    const uint32_t pair = decode_field(word, 2 * j + kSide);
    // float16's exponent ends three bits higher, and the codes are then their values times 2^-14.
    return scale_pair<T, kSide>(kIsFloat16<T> ? (pair & 0x80008000) | (pair << 3 & 0x0E000E00) : pair, scales);
  }

  /// A scale group as a fragment. Word t of a pair has just what lane 4g + t must hold.
  template <class T>
  WOOTZ_DEVICE static uint4 group_fragment(uint32_t word, uint32_t scale_word, int half) {
    const uint32_t scales = decode_scales<T>(scale_word, half);
    return {scaled_field<T, 0>(word, 0, scales), scaled_field<T, 1>(word, 0, scales),
            scaled_field<T, 0>(word, 1, scales), scaled_field<T, 1>(word, 1, scales)};
  }
#endif
};

/// An item is one scale group of the two pairs that share a word of scales: a lane's share of a tile.
struct Nvfp4::Pack : PackJob {
  static constexpr int kTileItems = 32;

  using PackJob::PackJob;

  WOOTZ_INLINE int64_t k_blocks() const { return ceil_div(spec.k, kBlockK); }
  int64_t items() const { return warp_tiles_of(spec) * (k_blocks() + 1) * kTileItems; }

  WOOTZ_INLINE void operator()(int64_t item) const {
    const int64_t warp_tile = item / kTileItems / (k_blocks() + 1), k_block = item / kTileItems % (k_blocks() + 1);
    const int lane = static_cast<int>(item % kTileItems);
    if (k_block < k_blocks()) {
      Tile& tile = reinterpret_cast<Tile*>(out.data)[warp_tile * k_blocks() + k_block];
      return pack_group(tile, warp_tile, 4 * k_block + lane % 4, lane / 4);
    }
    // After its K blocks, a warp tile has an item for each row's scale.
    const int64_t row = row_of(spec, warp_tile * kWarpTilePairs + lane / 2, lane % 2);
    out_scales[warp_tile * kTileItems + lane] = row < spec.n ? row_scales[row] : 0;
  }

 private:
  WOOTZ_INLINE void pack_group(Tile& tile, int64_t warp_tile, int64_t group, int first_pair) const {
    uint32_t scale_word = 0;
    for (int half = 0; half < 2; ++half) {
      uint32_t words[4] = {};
      for (int side = 0; side < 2; ++side) {
        const int64_t row = row_of(spec, warp_tile * kWarpTilePairs + 8 * half + first_pair, side);
        const int64_t columns = spec.k - group * kNvfp4Group;
        const float scale = row < spec.n && columns > 0 ? float(bit_cast<E4M3>(scales.row(row)[group])) : 0;
        if (scale == 0) continue;
        scale_word |= encode_scale(fabsf(scale), half, side);
        for (int i = 0; i < kNvfp4Group / 2 && 2 * i < columns; ++i) {
          const uint32_t both = codes.row(row)[group * kNvfp4Group / 2 + i] ^ (scale < 0 ? 0x88 : 0);
          words[i % 4] |= encode_field(both & 15, both >> 4, i / 4 * 2 + side);
        }
      }
      for (int i = 0; i < 4; ++i) tile.codes[8 * half + first_pair][place_of(first_pair, group % 4)][i] = words[i];
    }
    tile.scales[first_pair][group % 4] = scale_word;
  }
};

struct Nvfp4::Reader {
  static constexpr int kSpan = kBlockK;
  const Tile* tiles;
  int64_t k_blocks;

  Reader(const Tensor& weight, const Tensor&, const WeightSpec& spec)
      : tiles(data_of<const Tile>(weight)), k_blocks(k_blocks_of(spec)) {}

  WOOTZ_INLINE void read(float* values, int64_t pair, int side, int64_t first, int64_t count) const {
    const Tile* tile = tiles + pair / kWarpTilePairs * k_blocks + first / kBlockK;
    const int own = static_cast<int>(pair % kWarpTilePairs);
    for (int64_t i = 0; i < count; i += kBlockK, ++tile)
      side ? read_tile<1>(values + i, *tile, own) : read_tile<0>(values + i, *tile, own);
  }

 private:
  /// The loops are shaped for the CPU's vectors.
  template <int kSide>
  WOOTZ_INLINE static void read_tile(float* values, const Tile& tile, int pair) {
    uint32_t fields[4][2][4];
    for (int group = 0; group < 4; ++group) {
      const auto& words = tile.codes[pair][place_of(pair, group)];
      for (int i = 0; i < 4; ++i) fields[group][0][i] = decode_field(words[i], kSide);
      for (int i = 0; i < 4; ++i) fields[group][1][i] = decode_field(words[i], 2 + kSide);
    }
    const auto codes = bit_cast<std::array<uint16_t, kBlockK>>(fields);
    for (int group = 0; group < 4; ++group) {
      const uint32_t scales = decode_scales<BFloat16>(tile.scales[pair % 8][group], pair / 8);
      const float scale = float(bit_cast<BFloat16>(static_cast<uint16_t>(scales >> 16 * kSide))) * 0x1p-119f;
#ifndef __CUDACC__
#pragma GCC unroll 1
#endif
      for (int i = group * kNvfp4Group; i < (group + 1) * kNvfp4Group; ++i) {
        // Through integers, because CPUs multiply subnormals slowly.
        constexpr int32_t kHalf = 126 << 23;
        const int32_t bits = (codes[i] & 0x1C0) << 16, magnitude = bits < 1 << 23 ? (bits ? kHalf : 0) : bits + kHalf;
        values[i] = with_sign(bit_cast<float>(magnitude), codes[i] >> 15) * scale;
      }
    }
  }
};

#ifdef __CUDACC__
template <class T>
class Nvfp4::Loader : public LoaderTraits<Nvfp4, T> {
 public:
  static constexpr float kFactor = kScale;

  WOOTZ_DEVICE Loader(SharedAddress tile, SharedAddress) {
    const int own = codes_offset(lane_index() / 4, lane_index() % 4);
    for (int half = 0; half < 2; ++half) codes_[half] = shared<uint4>(tile + own + codes_offset(8 * half, 0));
    scales_ = shared<uint32_t>(tile + offsetof(Tile, scales) + lane_index() * 4);
  }

  WOOTZ_DEVICE void fragments(uint4 (&a)[2], int half, int slice) const {
    const uint32_t scales = decode_scales<T>(scales_, half);
    auto first = [&](uint32_t word) { return scaled_field<T, 0>(word, slice, scales); };
    auto second = [&](uint32_t word) { return scaled_field<T, 1>(word, slice, scales); };
    const uint4 words = codes_[half];
    a[0] = {first(words.x), second(words.x), first(words.y), second(words.y)};
    a[1] = {first(words.z), second(words.z), first(words.w), second(words.w)};
  }

 private:
  uint4 codes_[2];
  uint32_t scales_;
};

/// A lane then has a part of every group, and so four times the scales to decode.
template <class T>
class Nvfp4::OrderedLoader : public LoaderTraits<Nvfp4, T> {
 public:
  static constexpr bool kInOrder = true;
  static constexpr float kFactor = kScale;

  WOOTZ_DEVICE OrderedLoader(SharedAddress tile, SharedAddress) {
    const int own = codes_offset(lane_index() % 8, lane_index() / 8);
    for (int half = 0; half < 2; ++half) codes_[half] = load_matrices(tile + own + codes_offset(8 * half, 0));
    scales_ = shared<uint4>(tile + offsetof(Tile, scales) + lane_index() / 4 * sizeof(uint4));
  }

  WOOTZ_DEVICE void fragments(uint4 (&a)[2], int half, int slice) const {
    a[0] = group_fragment<T>(slice ? codes_[half].z : codes_[half].x, slice ? scales_.z : scales_.x, half);
    a[1] = group_fragment<T>(slice ? codes_[half].w : codes_[half].y, slice ? scales_.w : scales_.y, half);
  }

 private:
  uint4 codes_[2], scales_;
};

/// The same, half a tile at a time.
template <class T>
class Nvfp4::WgmmaLoader {
 public:
  static constexpr float kFactor = kScale;

  /// The warp's first tile is at this offset in a stage, and it begins with this half.
  WOOTZ_DEVICE WgmmaLoader(int tile, int half)
      : codes_at_(tile + codes_offset(half * 8 + lane_index() % 8, lane_index() / 8)),
        scales_at_(tile + offsetof(Tile, scales) + lane_index() / 4 * 16) {}

  /// So many `halves` on from its first, in a tile that `is_new` or was loaded from before.
  WOOTZ_DEVICE void load(SharedAddress stage, int halves, bool is_new) {
    codes_ = load_matrices(stage + codes_at_ + codes_offset(8 * halves, 0));
    if (is_new) scales_ = shared<uint4>(stage + scales_at_);
  }

  WOOTZ_DEVICE void fragments(uint4 (&a)[4], int half) const {
    a[0] = group_fragment<T>(codes_.x, scales_.x, half), a[1] = group_fragment<T>(codes_.y, scales_.y, half);
    a[2] = group_fragment<T>(codes_.z, scales_.z, half), a[3] = group_fragment<T>(codes_.w, scales_.w, half);
  }

 private:
  const int codes_at_, scales_at_;
  uint4 codes_, scales_;
};
#endif

}  // namespace wootz
