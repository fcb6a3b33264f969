// The codes of NVFP4 and MXFP4 in a `Plane`, interleaved so that 8 weights become `mma` fragments in 12 instructions.
//
// A word has four fields. Field 2 * j + side holds two neighbouring columns.
#pragma once

#include "formats/tiled.h"

namespace wootz::e2m1 {

/// A field as two bfloat16: a code with its sign at bit 15 and the rest at bits 8-6 is its value times 2^-126.
///
/// Three fields keep that pattern and need only rotating. The fourth has the bits left over (4, 3, 1 and 0), which one
/// multiplication moves into place without a carry.
template <class Word>
WOOTZ_INLINE Word decode_field(Word word, int field) {
  constexpr uint32_t kPattern = 0x81C081C0;
  return (field < 3 ? rotate_right(word, 3 * field) : (word & 0x001B001B) * 0x1084) & kPattern;
}

/// The bits of a word whose `field` has the two codes of this byte.
WOOTZ_INLINE uint32_t encode_field(uint32_t byte, int field) {
  const uint32_t codes = (byte & 15) | byte >> 4 << 16;
  if (field == 3) return (codes & 0x80008) | (codes & 0x10001) << 4 | (codes & 0x60006) >> 1;
  return rotate_right((codes & 0x80008) << 12 | (codes & 0x70007) << 6, -3 * field & 31);
}

/// Adds one side of a step, from a row's codes that have so many `columns` left.
WOOTZ_INLINE void encode_step(Plane::Words& words, const uint8_t* codes, int64_t columns, int side, bool negate) {
  for (int i = 0; i < kStepColumns / 2 && 2 * i < columns; ++i) {
    words[i % 4] |= encode_field(codes[i] ^ (negate ? 0x88 : 0), i / 4 * 2 + side);
  }
}

/// A row of a tile, with each step's codes times `scale_of(step)`. The loops are shaped for the CPU's vectors.
template <int kSide, class Scale>
WOOTZ_INLINE void read(float* values, const Plane& plane, int pair, Scale scale_of) {
  uint32_t fields[kSteps][2][4];
  for (int step = 0; step < kSteps; ++step) {
    const Plane::Words& words = plane(pair, step);
    for (int t = 0; t < 4; ++t) fields[step][0][t] = decode_field(words[t], kSide);
    for (int t = 0; t < 4; ++t) fields[step][1][t] = decode_field(words[t], 2 + kSide);
  }
  const auto codes = bit_cast<std::array<uint16_t, kBlockK>>(fields);
  for (int step = 0; step < kSteps; ++step) {
    const float scale = scale_of(step);
#ifndef __CUDACC__
#pragma GCC unroll 1
#endif
    for (int i = step * kStepColumns; i < (step + 1) * kStepColumns; ++i) {
      // Through integers, because CPUs multiply subnormals slowly.
      constexpr int32_t kHalf = 126 << 23;
      const int32_t bits = (codes[i] & 0x1C0) << 16, magnitude = bits < 1 << 23 ? (bits ? kHalf : 0) : bits + kHalf;
      values[i] = with_sign(bit_cast<float>(magnitude), codes[i] >> 15) * scale;
    }
  }
}

#ifdef __CUDACC__
/// Two weights. `scales` has a T for each side.
template <class T, int kSide>
WOOTZ_DEVICE uint32_t scaled_field(uint32_t word, int j, uint32_t scales) {
  const uint32_t pair = decode_field(word, 2 * j + kSide);
  // float16's exponent ends three bits higher, and the codes are then their values times 2^-14.
  return scale_pair<T, kSide>(kIsFloat16<T> ? (pair & 0x80008000) | (pair << 3 & 0x0E000E00) : pair, scales);
}

template <class T>
WOOTZ_DEVICE uint4 fragment(uint32_t word, uint32_t scales) {
  return {scaled_field<T, 0>(word, 0, scales), scaled_field<T, 1>(word, 0, scales), scaled_field<T, 0>(word, 1, scales),
          scaled_field<T, 1>(word, 1, scales)};
}
#endif

#ifdef WOOTZ_ISA
/// `Format::scales_of(tile, pair, steps)` gives both sides' scales as bfloat16, for the step that each lane names.
/// Their values are those times its kScaleFactor.
template <Isa kIsa, class Format>
class Decoder : public TileDecoder<kIsa, typename Format::Tile> {
  using Words = simd::Words;
  using Vector = simd::Vector;

 public:
  using TileDecoder<kIsa, typename Format::Tile>::TileDecoder;

  /// Through float16, which CPUs upcast at full speed even if it is subnormal.
  Span operator()(int64_t column) const {
    const auto scales = scales_at(column, simd::iota() % kSteps);
    const NarrowSpan codes = fields(column, [](Words field, int) { return (field | field << 3) & 0x8E008E00; });
    return this->template upcast<Float16>(column, codes, [&](Vector values, int side, int step) {
      return values * simd::shuffle(scales[side], scales[side], (simd::iota() & ~3) + step);
    });
  }

  /// A step's four words look their magnitudes up in eight products with its scale.
  NarrowSpan narrow(int64_t column) const {
    const auto scales = scales_at(column, simd::iota() / 4 + this->step_at(column));
    const Words firsts = simd::iota() / 4 * 0x00080008;
    return fields(column, [&](Words field, int side) {
      const Words even = bit_cast<Words>(scales[side] * magnitudes(0)),
                  odd = bit_cast<Words>(scales[side] * magnitudes(1));
      return simd::look_up(even >> 16 | (odd & 0xFFFF0000), field >> 6 | firsts) | (field & 0x80008000);
    });
  }

 private:
  /// As a float16, a code is so many times too small. Scales make up for that.
  static constexpr float kCodeFactor = 0x1p14f;

  static Vector magnitudes(int parity) {
    return simd::lanes<Vector>(
        [=](int lane) { return float(bit_cast<E2M1>(uint8_t(lane % 4 * 2 + parity))) / kCodeFactor; });
  }

  std::array<Vector, 2> scales_at(int64_t column, Words steps) const {
    const Words both = Format::scales_of(this->tile_at(column), this->pair_, steps);
    constexpr float kFactor = Format::kScaleFactor * kCodeFactor;
    return {bit_cast<Vector>(both << 16) * kFactor, bit_cast<Vector>(both & 0xFFFF0000) * kFactor};
  }

  template <class Finish>
  NarrowSpan fields(int64_t column, Finish finish) const {
    const Words words = this->words_of(this->tile_at(column).codes, column);
    return this->in_order([&](int j, int side) { return finish(decode_field(words, 2 * j + side), side); });
  }
};
#endif

}  // namespace wootz::e2m1
