// The GEMM epilogue by the CPU's vectors, for a token's sums of one warp tile.
#pragma once

#include "core/simd.h"
#include "epilogue/epilogue.h"

namespace wootz::simd {
inline namespace WOOTZ_ISA {

class TileEpilogue {
 public:
  TileEpilogue(const LinearArgs& args, int64_t tile) : epilogue_(args), tile_(tile) {
    const bool by_pairs = info_of(args.spec).tiled;
    for (int i = 0; i < kWarpTilePairs; ++i) {
      const auto scales = epilogue_.load_row_scales(tile * kWarpTilePairs + i, by_pairs);
      const auto biases = epilogue_.load_bias(tile * kWarpTilePairs + i);
      for (int side = 0; side < 2; ++side) {
        scales_[2 * i + side] = scales.side[side], biases_[2 * i + side] = epilogue_.upcast(biases.side[side]);
      }
    }
  }

  /// The sums are by pairs.
  [[gnu::flatten]] void operator()(int64_t token, const float* sums) const {
    const float token_scale = epilogue_.load_token_scale(token);
    auto scaled = [&](int i) { return fma(upcast(sums + i), upcast(scales_ + i) * token_scale, upcast(biases_ + i)); };
    const int64_t n = epilogue_.spec.n;
    if (!epilogue_.spec.gated) {
      for (int i = 0; i < kWarpTileRows; i += kLanes) write(token, tile_ * kWarpTileRows + i, n, scaled(i));
      return;
    }
    for (int i = 0; i < kWarpTilePairs; i += kLanes) {
      const auto [first, second] = unzip(scaled(2 * i), scaled(2 * i + kLanes));
      const int64_t column = tile_ * kWarpTilePairs + i;
      write(token, column, n / 2, epilogue_.activates() ? activate(first, second) : first);
      if (!epilogue_.activates()) write(token, n / 2 + column, n, second);
    }
  }

 private:
  Vector activate(Vector gate, Vector value) const {
    if (epilogue_.gate.activation == Activation::gelu) {
      return lanes<Vector>([&](int lane) { return gelu(gate[lane]); }) * value;
    }
    return gate / (1 + exp2(SigmoidGate(epilogue_.gate.activation).exponent(gate))) * value;
  }

  /// Of the columns up to `end`.
  void write(int64_t token, int64_t column, int64_t end, Vector values) const {
    if (epilogue_.residual) {
      with_float_type(epilogue_.addend_dtype, [&]<class T>() {
        values += upcast(reinterpret_cast<const T*>(epilogue_.residual.row(token)) + column, end - column);
      });
    }
    auto write_as = [&]<class T>() { downcast(epilogue_.out_row<T>(token) + column, values, end - column); };
    if (!epilogue_.out_scale) return with_float_type(epilogue_.out_dtype, write_as);
    values *= 1 / epilogue_.load_out_scale();
    write_as.operator()<E4M3>();
  }

  Epilogue epilogue_;
  int64_t tile_;
  float scales_[kWarpTileRows], biases_[kWarpTileRows];
};

}  // namespace WOOTZ_ISA
}  // namespace wootz::simd
