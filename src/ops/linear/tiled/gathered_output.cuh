// How partial sums leave the tiled kernel, and whole ones that are few or that the copy engine cannot store.
//
// Of a cluster that splits K, block r finishes the sums of warps r, r + splits and so on. Every such warp puts its
// registers as they are where that block's ring was. Then all warps there add them up in the order of ranks, and store
// them. With few tokens the bound is one warp's latency, so addresses are worked out during the two waits.
#pragma once

#include "device/cluster.cuh"
#include "device/copy.cuh"
#include "ops/linear/tiled/factors.cuh"
#include "ops/linear/tiled/product.cuh"

namespace wootz {

template <class Product>
class GatheredOutput {
  static constexpr TileShape kShape = Product::kShape;
  static constexpr int kWarps = kShape.groups * wgmma::kWarps, kQuadBytes = kWarp * sizeof(float4);

 public:
  WOOTZ_DEVICE GatheredOutput(const TiledParams& params, Tile tile, int rank)
      : p(params), e(params.epilogue), tile(tile), rank(rank), splits(params.plan.splits) {}

  WOOTZ_DEVICE void store(Product& product, const TileFactors<Product>& factors, int warp) const {
    factors.share();
    const int owned = (kWarps - 1 - rank + splits) / p.splits;
    scatter(product, warp, owned);

    const int index = warp / p.sharers, source = rank + index * splits;
    const int quads = index < owned ? Product::quads(source, p.tokens - tile.first_token, p.plan.tokens) : 0;
    const Share share{source, parts_of(index) + Product::own_sums(), warp % p.sharers, p.sharers.value(), quads};
    if (p.pairs_become == PairsBecome::words) return finish<PairsBecome::words>(share, factors);
    if (p.pairs_become == PairsBecome::halves) return finish<PairsBecome::halves>(share, factors);
    if constexpr (Product::kFp8) {
      if (p.pairs_become == PairsBecome::codes) return finish<PairsBecome::codes>(share, factors);
    }
    finish<PairsBecome::anything>(share, factors);
  }

 private:
  /// A warp takes every so many quads of one of the owned warps.
  struct Share {
    int source;
    SharedAddress from;
    int first, step, end;
  };

  // Shared memory holds [owned warps][ranks][quads][lanes].
  WOOTZ_DEVICE int part_bytes() const {
    return kShape.slabs * (kShape.swapped() ? p.plan.tokens : kShape.width) / 8 * kQuadBytes;
  }
  WOOTZ_DEVICE SharedAddress parts_of(int index) const {
    return dynamic_shared_memory() + index * splits * part_bytes();
  }

  WOOTZ_DEVICE Barrier summed() const { return Ring{p.plan.ring}.summed(); }

  WOOTZ_DEVICE void scatter(Product& product, int warp, int owned) const {
    if (splits > 1) cluster::arrive();  // This block's ring is free.
    const int owner = warp % p.splits;
    SharedAddress to = parts_of(warp / p.splits) + rank * part_bytes() + lane_index() * sizeof(float4);
    SharedAddress signal = summed().address;
    if (owner != rank) to = cluster::remote(to, owner), signal = cluster::remote(signal, owner);
    if (threadIdx.x == 0) summed().arrive_expecting(owned * (splits - 1) * part_bytes());
    pin(to), pin(signal);
    splits > 1 ? cluster::wait() : sync_some(kShape.threads());
    if (owner == rank) {
      product.for_each_quad([&](int quad, float4 sums) { store_four(to + quad * kQuadBytes, sums); });
    } else {
      product.for_each_quad([&](int quad, float4 sums) { cluster::send(to + quad * kQuadBytes, sums, signal); });
    }
  }

  template <class Unit, class Matrix>
  WOOTZ_DEVICE static Unit* unit_at(const Matrix& matrix, Place at) {
    return reinterpret_cast<Unit*>(matrix.data + int64_t{at.token} * static_cast<int>(matrix.strides[0])) + at.pair;
  }

  /// Two quads at a time, which are four pairs, with the next two's residuals under way.
  template <PairsBecome kForm>
  WOOTZ_DEVICE void finish(const Share& share, const TileFactors<Product>& factors) const {
    constexpr bool kWords = kForm == PairsBecome::words, kHalves = kForm == PairsBecome::halves;
    constexpr bool kCodes = kForm == PairsBecome::codes;
    const bool adds = !kHalves && !kCodes && e.residual;
    const float out_scale = kWords || kHalves ? 1 : e.load_out_scale();
    auto within_tile = [&](int first, int i) {
      return Product::place(share.source, first + i / 2 * share.step, i % 2);
    };
    auto for_each_pair = [&](int first, auto visit) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Place at(tile.first_token + within_tile(first, i).token, tile.first_pair + within_tile(first, i).pair);
        visit(i, at, (first + i / 2 * share.step < share.end) & (at.token < p.tokens) & (at.pair < p.pairs));
      }
    };
    Epilogue::Raw coming[4] = {};
    auto load_residuals = [&](int first) {
      for_each_pair(first, [&](int i, Place at, bool exists) {
        if (!exists) return;
        coming[i] = kWords ? Epilogue::Raw{*unit_at<const uint32_t>(e.residual, at)}
                           : e.load_residual(at.token, e.columns_of(at.pair));
      });
    };

    if (adds) load_residuals(share.first);
    sync_some(kShape.threads());
    summed().wait(0);
#pragma unroll 1
    for (int first = share.first; first < share.end; first += 2 * share.step) {
      float sums[4][2] = {};
      SharedAddress from = share.from + first * kQuadBytes;
      const int step = first + share.step < share.end ? share.step : 0;
#pragma unroll 1
      for (int left = splits; left > 0; --left, from += part_bytes()) {
        for (int i = 0; i < 2; ++i) Product::add_quad(sums[2 * i], sums[2 * i + 1], from + i * step * kQuadBytes);
      }
      if (factors.any()) {
        for (int i = 0; i < 4; ++i) {
          const Place at = Product::place(share.source, first + i / 2 * step, i % 2);
          factors.apply(at.token, at.pair, sums[i][0], sums[i][1]);
        }
      }
      const Epilogue::Raw added[4] = {coming[0], coming[1], coming[2], coming[3]};
      if (adds) {
        for (int i = 0; kWords && i < 8; ++i) sums[i / 2][i % 2] += e.widen(added[i / 2].side[0] >> i % 2 * 16);
        load_residuals(first + 2 * share.step);
      }
      if constexpr (kHalves || kCodes) {
        with_fused_gate(e.gate.activation, [&](auto gate) {
          for (auto& pair : sums) pair[0] = gate(pair[0], pair[1]);
        });
      }
      for_each_pair(first, [&](int i, Place at, bool exists) {
        if (kHalves) return store_if(exists, unit_at<uint16_t>(e.out, at), p.narrow(sums[i][0], 0));
        if (kCodes)
          return store_if(exists, unit_at<uint8_t>(e.out, at), make_e4m3_pair(sums[i][0] * (1 / out_scale), 0));
        if (kWords) return store_if(exists, unit_at<uint32_t>(e.out, at), p.narrow(sums[i][0], sums[i][1]));
        if (exists)
          e.store(e.out.row(at.token), e.columns_of(at.pair), sums[i][0], sums[i][1], {}, added[i], out_scale);
      });
    }
  }

  const TiledParams& p;
  const Epilogue& e;
  const Tile tile;
  const int rank, splits;
};

}  // namespace wootz
