// The scales and biases that a tile's sums meet on their way out.
#pragma once

#include "device/wgmma.cuh"
#include "ops/linear/tiled/params.cuh"

namespace wootz {

/// Thread i loads those of row i and token i before the main loop, and shows them to the others after it.
template <class Product>
class TileFactors {
  static constexpr TileShape kShape = Product::kShape;
  static_assert(std::max(kShape.most_tokens(), kShape.rows()) <= kShape.threads());

 public:
  /// This part may come before the dependency wait.
  WOOTZ_DEVICE TileFactors(const TiledParams& params, Tile tile) : p(params), e(params.epilogue), tile(tile) {
    if (!e.row_scales) return;
    const int64_t by_pairs = min(2 * int64_t{tile.first_pair} + threadIdx.x, e.spec.n - 1);
    row_scale = e.row_scales[kShape.packed() ? by_pairs : own_row()];
  }

  WOOTZ_DEVICE bool any() const { return p.has_factors; }

  WOOTZ_DEVICE void load_inputs() {
    if (!any()) return;
    bias = e.bias ? reinterpret_cast<const uint16_t*>(e.bias)[own_row()] : 0;
    token_scale = e.load_token_scale(min(tile.first_token + static_cast<int>(threadIdx.x), p.tokens - 1));
  }

  /// A barrier must follow.
  WOOTZ_DEVICE void share() const {
    if (!any()) return;
    if (threadIdx.x < kShape.rows())
      shared<float2>(of_row(threadIdx.x)) = {row_scale * Product::kFactor, e.widen(bias)};
    if (threadIdx.x < p.plan.tokens) shared<float>(of_token(threadIdx.x)) = token_scale;
  }

  WOOTZ_DEVICE void apply(int token, int pair, float& first, float& second) const {
    const float4 rows = shared<float4>(of_row(2 * pair));
    const float scale = shared<float>(of_token(token));
    first = first * scale * rows.x + rows.y, second = second * scale * rows.z + rows.w;
  }

 private:
  WOOTZ_DEVICE int64_t own_row() const {
    return min(row_of(e.spec, tile.first_pair + threadIdx.x / 2, threadIdx.x % 2), e.spec.n - 1);
  }

  // float2{scale, bias} for each row, and then a scale for each token.
  WOOTZ_DEVICE SharedAddress of_row(int row) const { return dynamic_shared_memory() + p.plan.factors_offset + 8 * row; }
  WOOTZ_DEVICE SharedAddress of_token(int token) const { return of_row(kShape.rows()) + 4 * token; }

  const TiledParams& p;
  const Epilogue& e;
  const Tile tile;
  float row_scale = 1, token_scale = 1;
  uint32_t bias = 0;
};

}  // namespace wootz
