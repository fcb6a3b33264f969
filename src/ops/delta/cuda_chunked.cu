// The chunked kernel's products on `mma.sync`. Each warp reads the whole right operand, so shared memory is the bound.

#include "ops/delta/chunked.cuh"
#include "ops/delta/kernels.h"

namespace wootz::delta {
namespace {

struct WarpCores {
  static constexpr int kLoaders = 0, kTeams = 2;  ///< The registers have no room for a third.

  WOOTZ_DEVICE static void begin_loader() {}
  WOOTZ_DEVICE static void begin_producer() {}
  WOOTZ_DEVICE static void begin_consumer() {}
  WOOTZ_DEVICE static void publish() {}

  template <int kPending, class... Accumulators>
  WOOTZ_DEVICE static void wait(Accumulators&...) {}

  /// Two products: left K^T and left Q^T, where `left(j)` is a square.
  template <class T, class Left>
  WOOTZ_DEVICE static void multiply_by_rows(float* with_k, float* with_q, Left left, KeyTile right) {
    const SharedAddress own = right.at(lane_index() / 16 * 8 + lane_index() % 8, lane_index() / 8 % 2);
    for (int i = 0; i < kChunk / 2; ++i) with_k[i] = with_q[i] = 0;
#pragma unroll
    for (int j = 0; j < kMaxDim / 16; ++j) {
      const Square square = left(j);
#pragma unroll
      for (int i = 0; i < 2 * kSquares; ++i)
        add_product<T>((i < kSquares ? with_k : with_q) + i % kSquares * 8, square,
                       bit_cast<Square>(load_matrices(KeyTile::beside(own, 2 * j) + 16 * i * kLineBytes)));
    }
  }

  /// Both as one, with the warp's rows of K on the left.
  template <class T>
  WOOTZ_DEVICE static void multiply_keys(float (&acc)[kChunk], KeyTile keys, int warp) {
    multiply_by_rows<T>(
        acc, acc + kChunk / 2, [&](int j) { return bit_cast<Square>(load_matrices(square_at(keys, warp, j))); }, keys);
  }

  /// acc += left right, or without kAdd, acc = left right. A `ChunkTile` is upper triangular.
  template <class T, bool kAdd, int kCount, class Tile>
  WOOTZ_DEVICE static void multiply_by_columns(float (&acc)[kCount], const Square (&left)[kSquares], Tile right) {
    for (int i = 0; !kAdd && i < kCount; ++i) acc[i] = 0;
#pragma unroll
    for (int i = 0; i < kSquares; ++i) {
#pragma unroll
      for (int j = std::is_same_v<Tile, ChunkTile> ? i : 0; j < kCount / 8; ++j)
        add_product<T>(acc + 8 * j, left[i], load_right(right, i, j));
    }
  }
};

}  // namespace

void cuda_chunked(Context& context, const DeltaRuleArgs& args) { launch_chunked<WarpCores>(context, args); }

}  // namespace wootz::delta
