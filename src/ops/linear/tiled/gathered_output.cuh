// How partial sums leave the tiled kernel, and whole ones that are few or that the copy engine cannot store.
//
// Of a cluster that splits K, block r finishes the sums of warps r, r + splits and so on. Every such warp puts its
// registers as they are where that block's ring was. Then all warps there add them up in the order of ranks, and store
// them. With few tokens the bound is one warp's latency, so addresses are worked out during the two waits, and
// residuals come into shared memory during the main loop.
#pragma once

#include <array>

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

  /// After the dependency wait.
  WOOTZ_DEVICE void request_residuals(int warp) const {
    if (!e.residual || p.pairs_become != PairsBecome::words) return;
    const Share share = share_of(warp);
    SharedAddress to = own_residuals();
#pragma unroll 1
    for (int first = share.first; first < share.end; first += 2 * share.step, to += kResidualPitch) {
      for_each_pair(share, first, [&](int i, Place at, bool exists) {
        if (exists) copy_float(to + 4 * i, unit_at<const float>(e.residual, at));
      });
    }
  }

  WOOTZ_DEVICE void store(Product& product, const TileFactors<Product>& factors, int warp) const {
    factors.share();
    scatter(product, warp);
    const Share share = share_of(warp);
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

  /// A thread has a piece for each turn of `finish`.
  static constexpr int kResidualPitch = kShape.threads() * kPieceBytes;
  WOOTZ_DEVICE SharedAddress own_residuals() const {
    return dynamic_shared_memory() + p.plan.residuals_offset + threadIdx.x * kPieceBytes;
  }

  WOOTZ_DEVICE int owned() const { return (kWarps - 1 - rank + splits) / p.splits; }

  WOOTZ_DEVICE Share share_of(int warp) const {
    const int index = warp / p.sharers, source = rank + index * splits;
    const int quads = index < owned() ? Product::quads(source, p.tokens - tile.first_token, p.plan.tokens) : 0;
    return {source, parts_of(index) + Product::own_sums(), warp % p.sharers, p.sharers.value(), quads};
  }

  /// Calls `visit(i, place, exists)` for the four pairs of a share's two quads from `first` on.
  template <class Visit>
  WOOTZ_DEVICE void for_each_pair(const Share& share, int first, Visit visit) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int quad = first + i / 2 * share.step;
      const Place within = Product::place(share.source, quad, i % 2);
      const Place at(tile.first_token + within.token, tile.first_pair + within.pair);
      visit(i, at, (quad < share.end) & (at.token < p.tokens) & (at.pair < p.pairs));
    }
  }

  // Shared memory holds [owned warps][ranks][quads][lanes].
  WOOTZ_DEVICE int part_bytes() const {
    return kShape.slabs * (kShape.swapped() ? p.plan.tokens : kShape.width) / 8 * kQuadBytes;
  }
  WOOTZ_DEVICE SharedAddress parts_of(int index) const {
    return dynamic_shared_memory() + index * splits * part_bytes();
  }

  WOOTZ_DEVICE Barrier summed() const { return Ring{p.plan.ring}.summed(); }

  WOOTZ_DEVICE void scatter(Product& product, int warp) const {
    if (splits > 1) cluster::arrive();  // This block's ring is free.
    const int owner = warp % p.splits;
    SharedAddress to = parts_of(warp / p.splits) + rank * part_bytes() + lane_index() * sizeof(float4);
    SharedAddress signal = summed().address;
    if (owner != rank) to = cluster::remote(to, owner), signal = cluster::remote(signal, owner);
    if (threadIdx.x == 0) summed().arrive_expecting(owned() * (splits - 1) * part_bytes());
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

  /// Two quads at a time, which are four pairs.
  template <PairsBecome kForm>
  WOOTZ_DEVICE void finish(const Share& share, const TileFactors<Product>& factors) const {
    constexpr bool kWords = kForm == PairsBecome::words, kHalves = kForm == PairsBecome::halves;
    constexpr bool kCodes = kForm == PairsBecome::codes;
    const float out_scale = kWords || kHalves ? 1 : e.load_out_scale();
    SharedAddress residuals = own_residuals();
    if (kWords) finish_copies();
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
      if (kWords && e.residual) {
        const auto added = bit_cast<std::array<uint32_t, 4>>(uint4(shared<uint4>(residuals)));
        for (int i = 0; i < 8; ++i) sums[i / 2][i % 2] += e.widen(added[i / 2] >> i % 2 * 16);
        residuals += kResidualPitch;
      }
      if constexpr (kHalves || kCodes) {
        with_fused_gate(e.gate.activation, [&](auto gate) {
          for (auto& pair : sums) pair[0] = gate(pair[0], pair[1]);
        });
      }
      for_each_pair(share, first, [&](int i, Place at, bool exists) {
        if (kHalves) return store_if(exists, unit_at<uint16_t>(e.out, at), make_pair(e.out_dtype, sums[i][0], 0));
        if (kCodes)
          return store_if(exists, unit_at<uint8_t>(e.out, at), make_e4m3_pair(sums[i][0] * (1 / out_scale), 0));
        if (kWords)
          return store_if(exists, unit_at<uint32_t>(e.out, at), make_pair(e.out_dtype, sums[i][0], sums[i][1]));
        if (!exists) return;
        const auto columns = e.columns_of(at.pair);
        e.store(e.out.row(at.token), columns, sums[i][0], sums[i][1], {}, e.load_residual(at.token, columns),
                out_scale);
      });
    }
  }

  const TiledParams& p;
  const Epilogue& e;
  const Tile tile;
  const int rank, splits;
};

}  // namespace wootz
