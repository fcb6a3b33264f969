// (I + N)^-1 for a strictly upper triangular N of 64 x 64, by four warps on `mma.sync`.
//
// A series in N would be shorter, but its terms grow to thousands where keys are alike. Here every operand is a part of
// N or of the inverse. Those are at most about 1, so they are float16 whatever the model's dtype.
#pragma once

#include <array>

#include "device/mma.cuh"
#include "device/row_tile.cuh"

namespace wootz::delta {

inline constexpr int kChunk = 64, kSquares = kChunk / 16;

using ChunkTile = RowTile<kChunk>;

/// 16 x 16 values. As a left operand it lies as A does, and as a right one each register is the transpose of that.
using Square = std::array<uint32_t, 4>;

/// From `value(i)`, for the eight accumulators of a square.
template <class T, class Value>
WOOTZ_DEVICE Square square_of(Value value) {
  return bit_cast<Square>(make_vector<T>(value));
}

WOOTZ_DEVICE float2 pair_at(const float* values, int even) {
  const uint64_t both = *reinterpret_cast<const uint64_t*>(values + even);
  return bit_cast<float2>(both);
}

template <class Tile>
WOOTZ_DEVICE SharedAddress square_at(Tile tile, int i, int j) {
  return Tile::beside(tile.at(lane_index() % 16, lane_index() / 16), 2 * j) + 16 * i * kLineBytes;
}

template <class Tile>
WOOTZ_DEVICE Square load_right(Tile tile, int i, int j) {
  return bit_cast<Square>(load_matrices_transposed(square_at(tile, i, j)));
}

WOOTZ_DEVICE void store_square(ChunkTile tile, int i, int j, const Square& left) {
  store_matrices(square_at(tile, i, j), {left[0], left[1], left[2], left[3]});
}

template <class T>
WOOTZ_DEVICE void add_product(float* acc, const Square& left, const Square& right) {
  mma<T>(acc, bit_cast<uint4>(left), right[0], right[1]), mma<T>(acc + 4, bit_cast<uint4>(left), right[2], right[3]);
}

WOOTZ_DEVICE Square halves_of(const float (&acc)[8]) {
  return square_of<Float16>([&](int i) { return acc[i]; });
}

/// Of the two blocks of 8 x 8 on a square's diagonal, by substitution. Tensor cores would take four steps for that, and
/// each would queue behind the other warps' products. A lane works out its whole row of one block.
WOOTZ_DEVICE Square invert_blocks(ChunkTile negated, int square) {
  const int t = lane_index() % 4, block = 2 * square + t % 2;
  int g = lane_index() / 4;
  pin(g);  // Or its row of I would be kept from chunk to chunk, and spill.
  float x[8];
  for (int j = 0; j < 8; ++j) x[j] = j == g;
#pragma unroll
  for (int i = 0; i < 7; ++i) {
    const auto row = bit_cast<std::array<Float16, 8>>(uint4(shared<uint4>(negated.at(8 * block + i, block))));
    for (int j = i + 1; j < 8; ++j) x[j] = fmaf(x[i], float(row[j]), x[j]);
  }
  const Square pairs = halves_of(x);
  const uint32_t of_even = t < 2 ? pairs[0] : pairs[2], of_odd = t < 2 ? pairs[1] : pairs[3];
  const uint32_t other = __shfl_xor_sync(~0U, t % 2 ? of_even : of_odd, 1);
  return {t % 2 ? other : of_even, 0, 0, t % 2 ? of_odd : other};
}

/// Of a square on the diagonal. If X has the inverses of its blocks, and C what -N has between them, it is (I + X C) X.
WOOTZ_DEVICE void invert_square(float (&inverse)[8], ChunkTile negated, int square) {
  const Square between = {0, 0, load_right(negated, square, square)[2], 0}, x = invert_blocks(negated, square);
  const float first = lane_index() / 4 == lane_index() % 4 * 2, second = lane_index() / 4 == lane_index() % 4 * 2 + 1;
  float sum[8] = {first, second, 0, 0, 0, 0, first, second};
  add_product<Float16>(sum, x, between);
  for (float& value : inverse) value = 0;
  add_product<Float16>(inverse, halves_of(sum), {transposed(x[0]), 0, 0, transposed(x[3])});
}

/// The warp has stored its 16 rows of -N from the diagonal on, and gets those of the inverse: `take(j, square)`. They
/// follow from X (I + N) = I, from left to right. `sync()` is a barrier of the four warps.
template <class Sync, class Take>
WOOTZ_DEVICE void invert(ChunkTile negated, int warp, Sync sync, Take take) {
  float diagonal[8];
  __syncwarp();
  invert_square(diagonal, negated, warp);
  store_square(negated, warp, warp, halves_of(diagonal));
  sync();

  float sums[kSquares][8] = {};
#pragma unroll
  for (int j = 0; j < kSquares; ++j) {
    float x[8];
    for (int i = 0; i < 8; ++i) x[i] = j == warp ? diagonal[i] : 0;
    if (j > warp) add_product<Float16>(x, halves_of(sums[j]), load_right(negated, j, j));
    if (j >= warp) {
#pragma unroll
      for (int later = j + 1; later < kSquares; ++later)
        add_product<Float16>(sums[later], halves_of(x), load_right(negated, j, later));
    }
    take(j, x);
  }
}

}  // namespace wootz::delta
