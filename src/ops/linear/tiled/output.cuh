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
  /// Thread i loads for row i and token i. This part may come before the dependency wait.
  WOOTZ_DEVICE TileOutput(const TiledParams& params, Tile tile) : p(params), e(params.epilogue), tile(tile) {
    if (!e.row_scales) return;
    const int pair = tile.first_pair + threadIdx.x / 2 % kPairs, side = threadIdx.x % 2;
    const int64_t row = min(row_of(e.spec, pair, side), e.spec.n - 1);
    row_scale = e.row_scales[kShape.packed ? min(int64_t{2 * pair + side}, e.spec.n - 1) : row];
  }

  WOOTZ_DEVICE void load_inputs() {
    if (!has_factors()) return;
    const int64_t row = min(row_of(e.spec, tile.first_pair + threadIdx.x / 2 % kPairs, threadIdx.x % 2), e.spec.n - 1);
    bias = e.bias ? reinterpret_cast<const uint16_t*>(e.bias)[row] : 0;
    token_scale = e.load_token_scale(min(tile.first_token + static_cast<int>(threadIdx.x), p.tokens - 1));
  }

  /// Through a 16-bit tile of its own in shared memory, which the copy engine stores during the next main loop.
  WOOTZ_DEVICE void store_behind(Product& product) const {
    if (threadIdx.x == 0) await_stores();
    share_factors(true);
    sync_some(kThreads);
    scale_and_bias(product);
    if (e.residual) add_residual(product);

    // Panels of 128 bytes by kTokens. A thread's own part of an address is added last, so the rest folds into
    // constants.
    const SharedAddress staging = dynamic_shared_memory() + p.plan.out_offset;
    auto stage_as = [&]<class Unit>(auto unit_of) {
      const unsigned own_byte = product.pair * sizeof(Unit);
      SharedAddress own[2];
      for (int odd = 0; odd < 2; ++odd) {
        own[odd] = staging + own_byte / kRowBytes * kTokens * kRowBytes +
                   swizzled(product.token + odd, own_byte / 16 % 8) + own_byte % 16;
      }
      // That byte and those that are added to it have no bits in common.
      product.for_each([&](int token, int pair, float& first, float& second) {
        const int byte = pair * sizeof(Unit);
        shared<Unit>((own[token % 2] ^ byte % kRowBytes) + (byte / kRowBytes * kTokens + token / 8 * 8) * kRowBytes) =
            unit_of(first, second);
      });
    };
    if (e.activates()) {
      with_fused_gate(e.activation, [&](auto gate) {
        product.for_each([&](int, int, float& first, float& second) { first = gate(first, second); });
      });
      stage_as.template operator()<uint16_t>([&](float first, float) { return narrow(first, 0); });
    } else if (e.out_dtype == DType::float16) {
      stage_as.template operator()<uint32_t>(
          [](float first, float second) { return make_pair<Float16>(first, second); });
    } else {
      stage_as.template operator()<uint32_t>(
          [](float first, float second) { return make_pair<BFloat16>(first, second); });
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

  /// In float32 by way of the ring's memory. Where K is split, each block adds up the parts of its share of the tokens.
  WOOTZ_DEVICE void reduce_and_store(Product& product, int rank) const {
    constexpr int kPitch = kShape.sums_pitch();
    const Barrier summed = Ring{p.plan.ring}.summed();
    const int splits = p.plan.splits, tokens = min(p.tokens - tile.first_token, kTokens);
    const int share = (tokens + splits - 1) * p.splits_reciprocal >> 16;
    auto tokens_of = [&](int block) { return clamp(tokens - block * share, 0, share); };
    // A block's own sums come first, and then what each of the others sends.
    auto part_at = [&](int from, int to) {
      return dynamic_shared_memory() + (from == to ? to * share : kTokens + (from - (from > to)) * share) * kPitch;
    };
    if (splits > 1) cluster::arrive();  // This block's ring is free.
    share_factors(rank == 0);
    sync_some(kThreads);
    scale_and_bias(product);
    const SharedAddress own = dynamic_shared_memory() + product.token * kPitch + product.pair * sizeof(float2);
    product.for_each([&](int token, int pair, float& first, float& second) {
      shared<float2>(own + token * kPitch + pair * sizeof(float2)) = {first, second};
    });
    if (splits > 1) publish_shared(), cluster::wait();
    sync_some(kThreads);
    if (const int to = threadIdx.x; splits > 1 && to == rank) {
      summed.arrive_expecting((splits - 1) * tokens_of(rank) * kPitch);
    } else if (splits > 1 && to < splits && tokens_of(to) > 0) {
      cluster::send(cluster::remote(part_at(rank, to), to), part_at(to, to), tokens_of(to) * kPitch,
                    cluster::remote(summed.address, to));
    }
    __syncwarp();

    // An item is four pairs of a token, and a thread takes a few at once.
    constexpr int kTokenItems = kPairs / 4, kBatch = 2;
    const int items = tokens_of(rank) * kTokenItems, first_token = tile.first_token + rank * share;
    auto token_of = [&](unsigned item) -> int { return first_token + item / kTokenItems; };
    auto pair_of = [&](unsigned item) -> int { return tile.first_pair + item % kTokenItems * 4; };
    auto exists = [&](int item) { return item < items && 2 * pair_of(item) < e.spec.n; };
    auto load_residuals = [&](uint4(&to)[kBatch], int item) {
      for (int i = 0; i < kBatch; ++i, item += kThreads) {
        const bool wanted = e.residual && whole_vectors() && exists(item);
        to[i] = wanted ? *reinterpret_cast<const uint4*>(e.residual.row(token_of(item)) + 4 * int64_t{pair_of(item)})
                       : uint4{};
      }
    };
    uint4 coming[kBatch];
    load_residuals(coming, threadIdx.x);
    if (splits > 1) summed.wait(0), cluster::arrive();

#pragma unroll 1
    for (int item = threadIdx.x; item < items; item += kBatch * kThreads) {
      const auto residuals = bit_cast<std::array<uint4, kBatch>>(coming);
      load_residuals(coming, item + kBatch * kThreads);
      float sums[kBatch][8] = {};
#pragma unroll 2
      for (int from = 0; from < splits; ++from) {
        for (int i = 0; i < kBatch; ++i) {
          const unsigned one = min(item + i * kThreads, items - 1);
          const SharedAddress at = part_at(from, rank) + one / kTokenItems * kPitch + one % kTokenItems * 32;
          const auto values = bit_cast<std::array<float, 8>>(std::array{shared<float4>(at), shared<float4>(at + 16)});
          for (int j = 0; j < 8; ++j) sums[i][j] += values[j];
        }
      }
      auto store_with = [&](auto store) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (const int one = item + i * kThreads; exists(one))
            store(token_of(one), pair_of(one), sums[i], residuals[i]);
        }
      };
      if (whole_vectors()) {
        store_with([&](int token, int pair, float(&v)[8], uint4 residual) { store_vector(token, pair, v, residual); });
      } else {
        store_with([&](int token, int pair, float(&v)[8], uint4) { store_pairs(token, pair, v); });
      }
    }
    __syncwarp();
    if (splits > 1) cluster::wait();  // Until then, the others may be reading this block's sums.
  }

 private:
  // float2{scale, bias} for each row, and then a scale for each token.
  WOOTZ_DEVICE SharedAddress row_factors(int row) const {
    return dynamic_shared_memory() + p.plan.factors_offset + 8 * row;
  }
  WOOTZ_DEVICE SharedAddress token_factor(int token) const { return row_factors(2 * kPairs) + 4 * token; }

  WOOTZ_DEVICE bool has_factors() const { return e.row_scales || e.token_scales || e.bias; }

  WOOTZ_DEVICE void share_factors(bool biased) const {
    if (!has_factors()) return;
    if (threadIdx.x < 2 * kPairs)
      shared<float2>(row_factors(threadIdx.x)) = {row_scale * Product::kFactor, biased ? e.widen(bias) : 0};
    if (threadIdx.x < kTokens) shared<float>(token_factor(threadIdx.x)) = token_scale;
  }

  WOOTZ_DEVICE void scale_and_bias(Product& product) const {
    if (!has_factors()) return;
    const SharedAddress rows_at = row_factors(2 * product.pair), tokens_at = token_factor(product.token);
    product.for_each([&](int token, int pair, float& first, float& second) {
      const float4 rows = shared<float4>(rows_at + 16 * pair);
      const float scale = shared<float>(tokens_at + 4 * token);
      first = first * scale * rows.x + rows.y, second = second * scale * rows.z + rows.w;
    });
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

  WOOTZ_DEVICE void store_vector(int token, int pair, const float (&sums)[8], uint4 residual) const {
    auto both = [&](int i, uint32_t added) {
      return e.residual ? narrow(sums[i] + e.widen(added), sums[i + 1] + e.widen(added >> 16))
                        : narrow(sums[i], sums[i + 1]);
    };
    *reinterpret_cast<uint4*>(e.out.row(token) + 4 * int64_t{pair}) = {both(0, residual.x), both(2, residual.y),
                                                                       both(4, residual.z), both(6, residual.w)};
  }

  WOOTZ_DEVICE void store_pairs(int token, int pair, float (&sums)[8]) const {
    char* row = e.out.row(token);
    if (p.vectors && !e.residual) {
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
  float row_scale = 1, token_scale = 1;
  uint32_t bias = 0;
};

}  // namespace wootz
