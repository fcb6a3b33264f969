// Row-major E4M3 codes, with a float32 scale for each row or for each block.
#pragma once

#include <algorithm>

#include "formats/dense.h"

#ifdef __CUDACC__
#include "device/upcast.cuh"
#endif

namespace wootz {

struct Fp8 {
  static constexpr FormatInfo kInfo{
      .bits = 8, .mainloop = MainloopKind::fp8, .precision = Precision::fp8, .block_k = kFp8BlockK, .row_scales = true};

  static bool describes(const WeightSpec& spec) { return spec.format == WeightFormat::fp8; }

  static void check(const Check& check, const Tensor& weight, const Tensor& scales, const WeightSpec& spec, DType) {
    check.tensor("weight", weight, DTypes(DType::float8_e4m3) | DType::uint8, {spec.n, spec.k});
    check.tensor("weight_scales", scales, DType::float32, {spec.n});
  }

  struct Reader {
    static constexpr int kSpan = 1;
    View<const E4M3> codes;
    WeightSpec spec;

    Reader(const Tensor& weight, const Tensor&, const WeightSpec& spec) : codes(weight), spec(spec) {}

    WOOTZ_INLINE void read(float* values, int64_t pair, int side, int64_t first, int64_t count) const {
      const E4M3* row = codes.row(row_of(spec, pair, side)) + first;
      for (int64_t i = 0; i < count; ++i) values[i] = float(row[i]);
    }
  };

  template <Isa kIsa>
  using Decoder = Dense::Decoder<kIsa, E4M3>;
  template <class T>
  class UpcastLoader;

  /// No loader has the bits of `wgmma`, because `mma.sync` sums FP8 more exactly.
  template <class T>
  using Loader = std::conditional_t<sizeof(T) == 1, DirectLoader<Fp8, T>, UpcastLoader<T>>;
};

struct Fp8Block {
  static constexpr FormatInfo kInfo{.bits = 8,
                                    .mainloop = MainloopKind::fp8,
                                    .precision = Precision::fp8,
                                    .block_k = kFp8BlockK,
                                    .block_scales = true};

  static bool describes(const WeightSpec& spec) { return spec.format == WeightFormat::fp8_block; }

  static void check(const Check& check, const Tensor& weight, const Tensor& scales, const WeightSpec& spec, DType) {
    check.tensor("weight", weight, DTypes(DType::float8_e4m3) | DType::uint8, {spec.n, spec.k});
    check.that(spec.block_rows > 0 && std::has_single_bit(static_cast<uint64_t>(spec.block_rows)), "block_rows is ",
               spec.block_rows, ", expected a power of two");
    check.tensor("weight_scales", scales, DType::float32, {ceil_div(spec.n, spec.block_rows), k_blocks_of(spec)});
  }

  struct Reader : Fp8::Reader {
    View<const float> scales;

    Reader(const Tensor& weight, const Tensor& scales, const WeightSpec& spec)
        : Fp8::Reader(weight, scales, spec), scales(scales) {}

    WOOTZ_INLINE void read(float* values, int64_t pair, int side, int64_t first, int64_t count) const {
      Fp8::Reader::read(values, pair, side, first, count);
      const float* scale = scales.row(row_of(spec, pair, side) / spec.block_rows) + first / kFp8BlockK;
      for (int64_t block = 0; block < count; block += kFp8BlockK, ++scale) {
        for (int64_t i = block; i < std::min(block + kFp8BlockK, count); ++i) values[i] *= *scale;
      }
    }
  };

  template <Isa>
  class Decoder;

  /// The kernels on `mma.sync` learn at run time which scales there are.
  template <class T>
  using Loader = Fp8::Loader<T>;
};

#ifdef __CUDACC__
template <class T>
class Fp8::UpcastLoader : public LoaderTraits<Fp8, T> {
 public:
  static constexpr float kFactor = kUpcastScale<T>;

  WOOTZ_DEVICE UpcastLoader(SharedAddress tile, SharedAddress) : tile_(tile) {}

  WOOTZ_DEVICE void fragments(uint4 (&a)[4], int half, int slice) const {
    const SharedAddress at = tile_ + swizzled(lane_index() / 4, lane_index() % 4 * 2 + slice) + half * 8 * kRowBytes;
    const uint4 first = shared<uint4>(at), second = shared<uint4>(at + kWarpTilePairs * kRowBytes);
    a[0] = upcast_operand<T>(first.x, second.x), a[1] = upcast_operand<T>(first.y, second.y);
    a[2] = upcast_operand<T>(first.z, second.z), a[3] = upcast_operand<T>(first.w, second.w);
  }

 private:
  SharedAddress tile_;
};
#endif

#ifdef WOOTZ_ISA
template <Isa kIsa>
class Fp8Block::Decoder {
 public:
  static constexpr int kSpanBytes = kSpanColumns;

  Decoder(const LinearArgs& args, int64_t pair) : codes_(args, pair) {
    for (int side = 0; side < 2; ++side) {
      scales_[side] =
          View<const float>(args.weight_scales).row(nearest_row(args.spec, pair, side) / args.spec.block_rows);
    }
  }

  Span operator()(int64_t column) const {
    const Span codes = codes_(column);
    return span_of(
        [&](int side, int first) { return codes[side][first / simd::kLanes] * scales_[side][column / kFp8BlockK]; });
  }

 private:
  Fp8::Decoder<kIsa> codes_;
  const float* scales_[2];
};
#endif

}  // namespace wootz
