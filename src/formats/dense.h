// Row-major floats, in the dtype of the activations.
#pragma once

#include "formats/format.h"

#ifdef __CUDACC__
#include "device/mma.cuh"
#endif

namespace wootz {

/// For weights that tensor cores take as they are.
template <class Format, class T>
class DirectLoader;

struct Dense {
  static constexpr FormatInfo kInfo{.bits = 16, .mainloop = MainloopKind::dense};

  static bool describes(const WeightSpec& spec) {
    return spec.format == WeightFormat::plain || spec.format == WeightFormat::dense;
  }

  static void check(const Check& check, const Tensor& weight, const Tensor&, const WeightSpec& spec, DType dtype) {
    check.tensor("weight", weight, dtype, {spec.n, spec.k});
  }

  template <Isa, class T>
  class Decoder;
  template <class T>
  using Loader = DirectLoader<Dense, T>;
  template <class T>
  using OrderedLoader = Loader<T>;
};

#ifdef __CUDACC__
template <class Format, class T>
class DirectLoader : public LoaderTraits<Format, T> {
 public:
  static constexpr bool kInOrder = true;

  WOOTZ_DEVICE DirectLoader(SharedAddress tile, SharedAddress) : tile_(tile) {}

  /// Each two fragments go with 16 bytes of x in a lane.
  WOOTZ_DEVICE void fragments(uint4 (&a)[2], int half, int slice) const {
    const int lane = lane_index(), row = lane / 8 % 2 * kWarpTilePairs + lane % 8;
    for (int i = 0; i < 2; ++i) {
      a[i] = load_matrices(tile_ + swizzled(row, 4 * slice + 2 * i + lane / 16) + half * 8 * kRowBytes);
    }
  }

 private:
  SharedAddress tile_;
};
#endif

#ifdef WOOTZ_ISA
template <Isa, class T>
class Dense::Decoder {
 public:
  static constexpr int kSpanBytes = kSpanColumns * sizeof(T);

  Decoder(const LinearArgs& args, int64_t pair) : k_(args.spec.k) {
    for (int side = 0; side < 2; ++side)
      rows_[side] = View<const T>(args.weight).row(nearest_row(args.spec, pair, side));
  }

  Span operator()(int64_t column) const {
    auto span = [&](int64_t left) {
      return span_of([&](int side, int first) { return simd::upcast(rows_[side] + column + first, left - first); });
    };
    return column + kSpanColumns <= k_ ? span(kSpanColumns) : span(k_ - column);
  }

  NarrowSpan narrow(int64_t column) const requires(std::is_same_v<T, BFloat16> || sizeof(T) == 1) {
    auto span = [&](int64_t left) {
      auto words = [&](int side, int first) {
        return bit_cast<simd::Words>(simd::operands<BFloat16>(rows_[side] + column + first, left - first));
      };
      return NarrowSpan{{{words(0, 0), words(0, kSpanColumns / 2)}, {words(1, 0), words(1, kSpanColumns / 2)}}};
    };
    return column + kSpanColumns <= k_ ? span(kSpanColumns) : span(k_ - column);
  }

 private:
  const T* rows_[2];
  int64_t k_;
};
#endif

}  // namespace wootz
