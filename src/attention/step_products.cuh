// A warp's two products on `mma.sync`, for a step of 32 keys in shared memory.
#pragma once

#include <array>

#include "attention/online_softmax.cuh"
#include "device/row_tile.cuh"
#include "device/upcast.cuh"

namespace wootz {

/// For kBands of 16 rows, and kWidth sixteens of the values' columns. `sixteen(i)` says which of a key's or a value's
/// is the warp's i-th.
template <class T, bool kFp8, int kWidth, int kBands = 1>
struct StepProducts {
  static constexpr int kKeys = kWarp;
  using Tile = RowTile<kKeys>;
  using Scores = float[kKeys / 2];
  using Accumulators = float[kWidth * 8];

  /// Adds kDepth sixteens, whose A operands are `query_of(i, band)`.
  template <int kDepth, int kUnrolled = kDepth, class Sixteen, class Query>
  WOOTZ_DEVICE static void of_keys(Scores (&scores)[kBands], Tile keys, Sixteen sixteen, Query query_of) {
    const int lane = lane_index();
    const SharedAddress own = kFp8 ? keys.at(lane, 0) : keys.at(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll kUnrolled
    for (int i = 0; i < kDepth; ++i) {
      uint4 query[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) query[band] = query_of(i, band);
      if constexpr (kFp8) {
        pace_upcasts(i);
        const auto k = bit_cast<std::array<uint32_t, 4>>(load_matrices(Tile::beside(own, sixteen(i))));
#pragma unroll
        for (int j = 0; j < 4; ++j) mma<T>(scores[0] + 4 * j, query[0], upcast<T, 0, 1>(k[j]), upcast<T, 2, 3>(k[j]));
      } else {
#pragma unroll
        for (int key = 0; key < kKeys; key += 16) {
          const uint4 k = load_matrices(Tile::beside(own, 2 * sixteen(i)) + key * kLineBytes);
#pragma unroll
          for (int band = 0; band < kBands; ++band) {
            mma<T>(scores[band] + key / 2, query[band], k.x, k.y);
            mma<T>(scores[band] + key / 2 + 4, query[band], k.z, k.w);
          }
        }
      }
    }
  }

  template <class Sixteen>
  WOOTZ_DEVICE static void of_values(Accumulators (&acc)[kBands], const Scores (&scores)[kBands], Tile values,
                                     Sixteen sixteen) {
    const int lane = lane_index();
    const SharedAddress own = kFp8 ? values.at(lane, 0) : values.at(lane % 16, lane / 16);
    uint4 probs[kBands][2];
    for (int i = 0; i < 2 * kBands; ++i) probs[i / 2][i % 2] = probs_operand<T>(scores[i / 2] + i % 2 * 8);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if constexpr (kFp8) {
        pace_upcasts(i);
        // A register has two columns of two keys.
        const auto v = bit_cast<std::array<uint32_t, 4>>(load_matrices_transposed(Tile::beside(own, sixteen(i))));
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          mma<T>(acc[0] + 8 * i, probs[0][j], upcast<T, 0, 2>(v[2 * j]), upcast<T, 0, 2>(v[2 * j + 1]));
          mma<T>(acc[0] + 8 * i + 4, probs[0][j], upcast<T, 1, 3>(v[2 * j]), upcast<T, 1, 3>(v[2 * j + 1]));
        }
      } else {
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const uint4 v = load_matrices_transposed(Tile::beside(own, 2 * sixteen(i)) + 16 * j * kLineBytes);
#pragma unroll
          for (int band = 0; band < kBands; ++band) {
            mma<T>(acc[band] + 8 * i, probs[band][j], v.x, v.y);
            mma<T>(acc[band] + 8 * i + 4, probs[band][j], v.z, v.w);
          }
        }
      }
    }
  }

 private:
  /// With the widest heads, ptxas would upcast so far ahead that registers spill.
  WOOTZ_DEVICE static void pace_upcasts(int i) {
    if (kWidth == 16 && i % 4 == 0) __syncwarp();
  }
};

}  // namespace wootz
