// Products by a stack of weights: one for each head, or for each expert.
#pragma once

#include "core/view.h"
#include "ops/activation/functions.h"
#include "wootz/linear.h"

namespace wootz {

/// Some neighbouring rows of x that go with one weight.
struct alignas(16) TokenTile {
  int matrix, first, count;
  int16_t place, band;  ///< It is one of `band` tiles in a row that should pass over their weight together.
};

/// A list that an earlier kernel writes.
struct TokenTiles {
  const TokenTile* tiles = nullptr;
  const int* count = nullptr;
  int64_t most = 0;
};

struct StackedProduct {
  /// The weight, its scales and the bias have a first dimension more. Without `tiles`, x and the results have a second.
  LinearArgs args;
  Gate gate;
  TokenTiles tiles;  ///< Without any, each weight takes all tokens.

  /// The product of one weight, with all rows.
  LinearArgs at(int64_t matrix) const {
    LinearArgs one = args;
    for (Tensor* own : {&one.weight, &one.weight_scales, &one.bias}) *own = select(*own, 0, matrix);
    for (Tensor* rows : {&one.x, &one.out, &one.residual}) *rows = rows->dims == 3 ? select(*rows, 1, matrix) : *rows;
    return one;
  }
};

/// The sizes of tiles that `cuda_stacked_product` takes.
inline constexpr int kSmallStackTile = 16, kLargeStackTile = 64;

/// On any card. No tile has more than `tile_tokens`.
void cuda_stacked_product(Context& context, const StackedProduct& product, int tile_tokens);

}  // namespace wootz
