// bfloat16 in 12.25 bits, with every bit kept.
//
// A weight's low byte stays as it is. Its high byte has the sign and seven bits of the exponent, and among 64
// neighbours in a row those nearly all lie in a window of 8. So four bits say it: the sign, and the distance from the
// window's base. 8 weights become fragments in 9 instructions.
//
// About one weight in 12,000 of a trained model lies outside its window. Its three bits are still right modulo 8, and
// an escape flips the other four in the registers. A weight with over 8 of those in half a tile does not fit.
#pragma once

#include "formats/tiled.h"

namespace wootz {

struct Lossless : Tiled<Lossless> {
  static constexpr int kEscapes = 8;

  /// Byte 2 * side + i of a word is column 8j + 2t + i.
  struct Tile {
    Plane highs;  ///< Those of j = 0 are in place. Those of j = 1 are rotated by four bits.
    Plane lows[2];
    uint8_t bases[kWarpTilePairs][2];  ///< With kHasEscapes, if their half has any. That saves the kernels a load.
    uint16_t escapes[2][kEscapes];     ///< Of each half, and then zeros.
  };

  static constexpr FormatInfo kInfo{.bits = 12,
                                    .mainloop = MainloopKind::dequantize,
                                    .dtype = DType::bfloat16,
                                    .tile_bytes = sizeof(Tile),
                                    .tiled = true};

  static bool describes(const WeightSpec& spec) { return spec.format == WeightFormat::lossless; }

  static void check(const Check& check, const PackArgs& args) {
    check.tensor("codes", args.codes, DType::bfloat16, {args.spec.n, args.spec.k});
    check.tensor("misfit", args.misfit, DType::int32, {1});
  }

  /// A part is a half.
  static constexpr int kParts = 2;

  struct Survey;

  WOOTZ_INLINE static void pack(const PackJob& job, Tile& tile, Corner corner, int half) {
    if (*job.misfit) return;
    int escapes = 0;
    for (int pair = 8 * half; pair < 8 * half + 8; ++pair) {
      const Row sides[2] = {{job, corner, pair, 0}, {job, corner, pair, 1}};
      for (int side = 0; side < 2; ++side) tile.bases[pair][side] = sides[side].base;
      for (int word = 0; word < 4 * kSteps; ++word) {
        const int step = word / 4, t = word % 4;
        uint32_t highs = 0, lows[2] = {};
        for (int i = 0; i < 8; ++i) {
          const int j = i / 4, byte = i % 4;
          const Row& row = sides[byte / 2];
          const uint32_t bits = row[step * kStepColumns + 8 * j + 2 * t + byte % 2];
          const uint32_t distance = ((bits >> 8) - row.base) % kWindow, flips = (row.base + distance) ^ high_of(bits);
          highs |= rotate_right(((bits >> 8 & 0x80) | distance) << 8 * byte, 4 * j);
          lows[j] |= (bits & 0xFF) << 8 * byte;
          if (flips) tile.escapes[half][escapes++] = Escape::of(pair % 8 * 4 + t, 2 * step + j, byte, flips);
        }
        tile.highs(pair, step)[t] = highs, tile.lows[0](pair, step)[t] = lows[0], tile.lows[1](pair, step)[t] = lows[1];
      }
    }
    for (int pair = 8 * half; escapes && pair < 8 * half + 8; ++pair) tile.bases[pair][0] |= kHasEscapes;
    for (int i = 0; i + 1 < escapes; ++i) tile.escapes[half][i] |= Escape::kHasNext;
    while (escapes < kEscapes) tile.escapes[half][escapes++] = 0;
  }

  template <int kSide>
  WOOTZ_INLINE static void read(float* values, const Tile& tile, int pair) {
    uint32_t highs[2 * kSteps][4];
    for (int i = 0; i < 2 * kSteps; ++i) {
      for (int t = 0; t < 4; ++t)
        highs[i][t] = decode(tile.highs(pair, i / 2)[t], i % 2, (tile.bases[pair][kSide] & ~kHasEscapes) * 0x01010101U);
    }
    for (int i = 0; i < kEscapes && tile.escapes[pair / 8][i]; ++i) {
      const Escape escape{tile.escapes[pair / 8][i]};
      if (escape.lane() / 4 == pair % 8) highs[escape.word()][escape.lane() % 4] ^= escape.flips();
    }
    for (int i = 0; i < 2 * kSteps; ++i) {
      for (int t = 0; t < 4; ++t) {
        const uint32_t high = highs[i][t] >> 16 * kSide, low = tile.lows[i % 2](pair, i / 2)[t] >> 16 * kSide;
        values[8 * i + 2 * t] = bit_cast<float>(high << 24 | (low & 0xFF) << 16);
        values[8 * i + 2 * t + 1] = bit_cast<float>(high >> 8 << 24 | (low & 0xFF00) << 8);
      }
    }
  }

  template <Isa>
  class Decoder;
  template <class T>
  class HalfLoader;

 private:
  static constexpr uint32_t kWindow = 8, kHasEscapes = 0x80;

  /// Which bits to flip, in which of a lane's 8 words of high bytes.
  struct Escape {
    static constexpr uint16_t kHasNext = 0x8000;
    uint32_t bits;

    WOOTZ_INLINE static uint16_t of(int lane, int word, int byte, uint32_t flips) {
      return word | flips | lane << 7 | byte << 12;
    }
    WOOTZ_INLINE bool has_next() const { return bits >= kHasNext; }
    WOOTZ_INLINE int word() const { return bits % 8; }
    WOOTZ_INLINE int lane() const { return bits >> 7 & 31; }
    WOOTZ_INLINE uint32_t flips() const { return (bits & 0x78) << (bits >> 9 & 24); }
  };

  WOOTZ_INLINE static uint32_t high_of(uint32_t bits) { return bits >> 8 & 0x7F; }

  /// Four high bytes. No sum carries.
  template <class Word>
  WOOTZ_INLINE static Word decode(Word word, int j, uint32_t bases) {
    return (rotate_right(word, -4 * j & 31) & 0x87878787) + bases;
  }

  /// A tile's part of a row that is being packed, with its best window. Padding is the least number in that.
  class Row {
   public:
    uint32_t base = 0;
    int outliers = 0;

    WOOTZ_INLINE Row(const PackJob& job, Corner corner, int pair, int side) {
      const int64_t row = row_of(job.spec, corner.pair + pair, side);
      if (row >= job.spec.n) return;
      bits_ = reinterpret_cast<const uint16_t*>(job.codes.row(row)) + corner.column;
      count_ = static_cast<int>(std::min<int64_t>(job.spec.k - corner.column, int{kBlockK}));
      uint32_t top = 0;
      for (int i = 0; i < count_; ++i) top = std::max(top, high_of(bits_[i]));
      outliers = count_;
      try_window(top);
      // The largest may be the outlier.
      for (int i = 0; i < count_ && outliers > 1; ++i) try_window(high_of(bits_[i]));
    }

    WOOTZ_INLINE uint32_t operator[](int i) const { return i < count_ ? bits_[i] : base << 8; }

   private:
    WOOTZ_INLINE void try_window(uint32_t top) {
      const uint32_t least = top < kWindow ? 0 : top - (kWindow - 1);
      int outside = 0;
      for (int i = 0; i < count_; ++i) outside += high_of(bits_[i]) - least >= kWindow;
      if (outside < outliers) base = least, outliers = outside;
    }

    const uint16_t* bits_ = nullptr;
    int count_ = 0;
  };
};

/// Finds whether every half fits, before any is written.
struct Lossless::Survey : TilesJob<Lossless> {
  using TilesJob::TilesJob;

  WOOTZ_INLINE void operator()(int64_t item) const {
    int outliers = 0;
    for (int row = 0; row < kWarpTilePairs && outliers <= kEscapes; ++row) {
      outliers += Row(*this, corner_of(item), static_cast<int>(item % kParts) * 8 + row / 2, row % 2).outliers;
    }
    if (outliers <= kEscapes) return;
#ifdef __CUDA_ARCH__
    *misfit = 1;
#else
    __atomic_store_n(misfit, 1, __ATOMIC_RELAXED);
#endif
  }
};

#ifdef __CUDACC__
template <class T>
class Lossless::HalfLoader {
 public:
  static constexpr float kFactor = 1;

  WOOTZ_DEVICE HalfLoader(int tile, int half)
      : planes_at_(tile + Plane::lane_offset(half)),
        bases_at_(tile + offsetof(Tile, bases) + 2 * (8 * half + lane_index() / 4)),
        escapes_at_(tile + offsetof(Tile, escapes) + half * kEscapeBytes) {}

  WOOTZ_DEVICE void load(SharedAddress stage, int halves, bool) {
    escapes_ = stage + halves * kEscapeBytes;
    bases_ = shared<uint16_t>(stage + bases_at_ + 2 * 8 * halves);
    for (int i = 0; i < 3; ++i) {
      const SharedAddress plane = stage + planes_at_ + i * sizeof(Plane);
      planes_[i] = bit_cast<Plane::Words>(load_matrices(plane + Plane::offset(8 * halves, 0)));
    }
  }

  WOOTZ_DEVICE void prepare() {
    const uint32_t bases = __byte_perm(bases_ & ~kHasEscapes, 0, 0x1100);
    for (int i = 0; i < 2 * kSteps; ++i) highs_[i] = decode(planes_[0][i / 2], i % 2, bases);
    // One half in twelve has any, and all lanes take the branch together.
    if (__builtin_expect(!(bases_ & kHasEscapes), 1)) return;
#pragma unroll 1
    for (SharedAddress at = escapes_ + escapes_at_;; at += sizeof(uint16_t)) {
      const Escape escape{shared<uint16_t>(at)};
      const uint32_t flips = escape.flips(), words = (escape.lane() == lane_index()) << escape.word();
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        if (words >> i & 1) asm("xor.b32 %0, %0, %1;" : "+r"(highs_[i]) : "r"(flips));  // Or it would also select.
      }
      if (!escape.has_next()) return;
    }
  }

  WOOTZ_DEVICE uint4 fragment(int step, int) const {
    auto weights = [&](int j, int side) {
      return __byte_perm(planes_[1 + j][step], highs_[2 * step + j], side ? 0x7362 : 0x5140);
    };
    return {weights(0, 0), weights(0, 1), weights(1, 0), weights(1, 1)};
  }

 private:
  static constexpr int kEscapeBytes = kEscapes * sizeof(uint16_t);

  const int planes_at_, bases_at_, escapes_at_;
  Plane::Words planes_[3];
  SharedAddress escapes_;  ///< Less `escapes_at_`.
  uint32_t bases_, highs_[2 * kSteps];
};
#endif

#ifdef WOOTZ_ISA
template <Isa kIsa>
class Lossless::Decoder : public TileDecoder<kIsa, Tile> {
 public:
  using TileDecoder<kIsa, Tile>::TileDecoder;

  Span operator()(int64_t column) const {
    return this->template upcast<BFloat16>(column, narrow(column),
                                           [](simd::Vector values, int, int) { return values; });
  }

  NarrowSpan narrow(int64_t column) const {
    using simd::Words;
    const int pair = this->pair_;
    const Tile& tile = this->tile_at(column);
    const uint32_t bases = ((tile.bases[pair][0] & ~kHasEscapes) | tile.bases[pair][1] << 16) * 0x0101U;
    const Words packed = this->words_of(tile.highs, column);
    Words highs[] = {Lossless::decode(packed, 0, bases), Lossless::decode(packed, 1, bases)};
    for (int i = 0; i < kEscapes && tile.escapes[pair / 8][i]; ++i) {
      const Escape escape{tile.escapes[pair / 8][i]};
      if (escape.lane() / 4 != pair % 8) continue;
      const uint32_t lane = 4 * (escape.word() / 2 - this->step_at(column)) + escape.lane() % 4;
      const Words flips = simd::iota() == lane ? Words{} + escape.flips() : Words{};
      escape.word() % 2 ? highs[1] ^= flips : highs[0] ^= flips;
    }
    return this->in_order([&](int j, int side) {
      auto spread = [&](Words bytes) { return (bytes >> 16 * side & 0xFF) | (bytes >> 16 * side & 0xFF00) << 8; };
      return spread(highs[j]) << 8 | spread(this->words_of(tile.lows[j], column));
    });
  }
};
#endif

}  // namespace wootz
