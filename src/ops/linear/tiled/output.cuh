// The two ways that a tile's sums leave the tiled kernel.
#pragma once

#include "device/cluster.cuh"
#include "device/wgmma.cuh"
#include "ops/linear/tiled/params.cuh"

namespace wootz {

/// Made before a tile's main loop, so that its scales and biases arrive meanwhile.
template <class Product>
class TileOutput {
  static constexpr TileShape kShape = Product::kShape;
  static constexpr int kThreads = kShape.groups * wgmma::kThreads, kTokens = kShape.tokens(),
                       kPairs = kShape.rows() / 2;
  static_assert(kTokens <= kThreads && 2 * kPairs <= kThreads);

 public:
  /// Thread i loads for row i and token i.
  WOOTZ_DEVICE TileOutput(const TiledParams& params, Tile tile) : p(params), e(params.epilogue), tile(tile) {
    const int pair = tile.first_pair + threadIdx.x / 2 % kPairs, side = threadIdx.x % 2;
    const int64_t row = min(row_of(e.spec, pair, side), e.spec.n - 1);
    row_scale = e.row_scales ? e.row_scales[kShape.packed ? min(int64_t{2 * pair + side}, e.spec.n - 1) : row] : 1;
    bias = e.bias ? reinterpret_cast<const uint16_t*>(e.bias)[row] : 0;
    token_scale = e.load_token_scale(min(tile.first_token + static_cast<int>(threadIdx.x), p.tokens - 1));
  }

  /// Through a 16-bit tile of its own in shared memory, which the copy engine stores during the next main loop.
  WOOTZ_DEVICE void store_behind(Product& product) const {
    if (threadIdx.x == 0) await_stores();
    share_factors();
    sync_some(kThreads);
    if (e.row_scales || e.bias) {
      product.for_each([&](int token, int pair, float& first, float& second) {
        apply_factors(product.token + token, product.pair + pair, first, second);
      });
    }
    if (e.residual) add_residual(product);

    // Panels of 128 bytes by kTokens.
    const SharedAddress staging = dynamic_shared_memory() + p.plan.out_offset;
    auto place = [&](int token, int byte) {
      return staging + byte / kRowBytes * kTokens * kRowBytes + swizzled(product.token + token, byte / 16 % 8) +
             byte % 16;
    };
    const unsigned own_pair = product.pair;
    if (e.activates()) {
      with_fused_gate(e.activation, [&](auto gate) {
        product.for_each([&](int, int, float& first, float& second) { first = gate(first, second); });
      });
      product.for_each([&](int token, int pair, float& first, float&) {
        shared<uint16_t>(place(token, 2 * (own_pair + pair))) = narrow(first, 0);
      });
    } else {
      product.for_each([&](int token, int pair, float& first, float& second) {
        shared<uint32_t>(place(token, 4 * (own_pair + pair))) = narrow(first, second);
      });
    }
    publish_shared();
    sync_some(kThreads);
    if (threadIdx.x != 0) return;
    const int pair_bytes = e.activates() ? 2 : 4;
#pragma unroll 1
    for (int byte = 0; byte < kPairs * pair_bytes; byte += kRowBytes) {
      p.out.store(staging + byte * kTokens, {tile.first_pair * pair_bytes + byte, tile.first_token, 0, 0});
    }
  }

  /// In float32 by way of the ring's memory. Where K is split, token i goes to block i % splits, which adds the parts.
  WOOTZ_DEVICE void reduce_and_store(Product& product, int rank) const {
    constexpr int kPitch = kShape.sums_pitch();
    const Barrier summed = Ring{p.plan.ring}.summed();
    const int splits = p.plan.splits, shift = __ffs(splits) - 1, part_pitch = (kTokens >> shift) * kPitch;
    const int tokens = min(p.tokens - tile.first_token, kTokens), own_tokens = (tokens - rank + splits - 1) >> shift;
    if (splits > 1) {
      if (threadIdx.x == 0) summed.arrive_expecting(splits * own_tokens * kPairs * sizeof(float2));
      cluster::arrive();
    }
    share_factors();
    sync_some(kThreads);

    // A thread's tokens are one of two, modulo 8.
    SharedAddress to[2], signal[2];
    for (int odd = 0; odd < 2; ++odd) {
      const int token = product.token + odd;
      to[odd] = dynamic_shared_memory() + rank * part_pitch + (token >> shift) * kPitch + product.pair * sizeof(float2);
      if (splits == 1) continue;
      to[odd] = cluster::remote(to[odd], token & (splits - 1));
      signal[odd] = cluster::remote(summed.address, token & (splits - 1));
    }
    auto scatter = [&](auto put) {
      product.for_each([&](int token, int pair, float& first, float& second) {
        const SharedAddress at = to[token % 2] + token / 8 * (8 * kPitch >> shift) + pair * sizeof(float2);
        if (product.token + token < tokens) put(at, float2{first, second}, signal[token % 2]);
      });
    };
    if (splits > 1) {
      cluster::wait();
      scatter([](SharedAddress at, float2 sums, SharedAddress barrier) { cluster::send(at, sums, barrier); });
    } else {
      scatter([](SharedAddress at, float2 sums, SharedAddress) { shared<float2>(at) = sums; });
    }

    // An item is four pairs of a token. Residuals are loaded a few items ahead.
    constexpr int kTokenItems = kPairs / 4, kAhead = 4;
    const int items = own_tokens * kTokenItems;
    auto token_of = [&](int item) { return (item / kTokenItems << shift) + rank; };
    auto pair_of = [&](int item) { return item % kTokenItems * 4; };
    auto load_residual = [&](int item) {
      const int pair = tile.first_pair + pair_of(item);
      if (!e.residual || !whole_vectors() || item >= items || 2 * pair >= e.spec.n) return uint4{};
      return *reinterpret_cast<const uint4*>(e.residual.row(tile.first_token + token_of(item)) + 4 * int64_t{pair});
    };
    uint4 residuals[kAhead];
    for (int i = 0; i < kAhead; ++i) residuals[i] = load_residual(threadIdx.x + i * kThreads);
    splits > 1 ? summed.wait(0) : sync_some(kThreads);

#pragma unroll 1
    for (int item = threadIdx.x; item < items; item += kThreads) {
      float sums[8] = {};
      SharedAddress from = dynamic_shared_memory() + item / kTokenItems * kPitch + pair_of(item) * sizeof(float2);
#pragma unroll 2
      for (int part = 0; part < splits; ++part, from += part_pitch) {
        const auto values = bit_cast<std::array<float, 8>>(std::array{shared<float4>(from), shared<float4>(from + 16)});
        for (int i = 0; i < 8; ++i) sums[i] += values[i];
      }
      for (int i = 0; i < 4; ++i) apply_factors(token_of(item), pair_of(item) + i, sums[2 * i], sums[2 * i + 1]);
      store_pairs(tile.first_token + token_of(item), tile.first_pair + pair_of(item), sums, residuals[0]);
      for (int i = 1; i < kAhead; ++i) residuals[i - 1] = residuals[i];
      residuals[kAhead - 1] = load_residual(item + kAhead * kThreads);
    }
  }

 private:
  // float2{scale, bias} for each row, and then a scale for each token.
  WOOTZ_DEVICE SharedAddress row_factors(int row) const {
    return dynamic_shared_memory() + p.plan.factors_offset + 8 * row;
  }
  WOOTZ_DEVICE SharedAddress token_factor(int token) const { return row_factors(2 * kPairs) + 4 * token; }

  WOOTZ_DEVICE void share_factors() const {
    if (threadIdx.x < 2 * kPairs)
      shared<float2>(row_factors(threadIdx.x)) = {row_scale * Product::kFactor, e.widen(bias)};
    if (threadIdx.x < kTokens) shared<float>(token_factor(threadIdx.x)) = token_scale;
  }

  WOOTZ_DEVICE void apply_factors(int token, int pair, float& first, float& second) const {
    const float4 rows = shared<float4>(row_factors(2 * pair));
    const float scale = shared<float>(token_factor(token));
    first = first * (rows.x * scale) + rows.y, second = second * (rows.z * scale) + rows.w;
  }

  WOOTZ_DEVICE uint32_t narrow(float low, float high) const {
    return e.out_dtype == DType::float16 ? make_pair<Float16>(low, high) : make_pair<BFloat16>(low, high);
  }

  WOOTZ_DEVICE void add_residual(Product& product) const {
    const int own_token = tile.first_token + product.token, own_pair = tile.first_pair + product.pair;
    const int tokens = p.tokens - own_token, pairs = static_cast<int>(e.spec.n / 2) - own_pair;
    const char* own = e.residual.row(own_token) + 4 * int64_t{own_pair};
    product.for_each([&](int token, int pair, float& first, float& second) {
      const auto* at = reinterpret_cast<const uint32_t*>(own + token * e.residual.strides[0]) + pair;
      const uint32_t both = token < tokens && pair < pairs ? *at : 0;
      first += e.widen(both), second += e.widen(both >> 16);
    });
  }

  WOOTZ_DEVICE bool whole_vectors() const { return p.vectors && !e.activates(); }

  /// Four pairs, scaled and biased. `residual` is theirs if `whole_vectors`.
  WOOTZ_DEVICE void store_pairs(int token, int pair, float (&sums)[8], uint4 residual) const {
    if (2 * pair >= e.spec.n) return;
    char* row = e.out.row(token);
    if (whole_vectors()) {
      auto both = [&](int i, uint32_t added) {
        return narrow(sums[i] + e.widen(added), sums[i + 1] + e.widen(added >> 16));
      };
      *reinterpret_cast<uint4*>(row + 4 * int64_t{pair}) = {both(0, residual.x), both(2, residual.y),
                                                            both(4, residual.z), both(6, residual.w)};
    } else if (p.vectors && !e.residual) {
      with_fused_gate(e.activation, [&](auto gate) {
        for (int i = 0; i < 4; ++i) sums[i] = gate(sums[2 * i], sums[2 * i + 1]);
      });
      *reinterpret_cast<uint2*>(row + 2 * int64_t{pair}) = {narrow(sums[0], sums[1]), narrow(sums[2], sums[3])};
    } else {
#pragma unroll 1
      for (int i = 0; i < 4; ++i) {
        const auto columns = e.columns_of(pair + i);
        e.store(row, columns, sums[0], sums[1], {}, e.load_residual(token, columns));
        for (int j = 2; j < 8; ++j) sums[j - 2] = sums[j];
      }
    }
  }

  const TiledParams& p;
  const Epilogue& e;
  const Tile tile;
  float row_scale, token_scale;
  uint32_t bias;
};

}  // namespace wootz
