// The sm90 GEMM's two epilogues: by TMA store, and split-K.
#pragma once

#include <array>

#include "device/cluster.cuh"
#include "device/copy.cuh"
#include "device/wgmma.cuh"
#include "gemm/sm90/mainloop.cuh"
#include "gemm/sm90/params.cuh"

namespace wootz {

struct PairScales {
  float4 rows;  ///< Each side's scale and bias.
  float token;

  WOOTZ_DEVICE void apply(float& first, float& second) const {
    first = first * token * rows.x + rows.y, second = second * token * rows.z + rows.w;
  }
};

/// A tile's scales and biases. Thread i loads those of row i and token i before the main loop, and shows them to the
/// others after it.
template <class Mainloop>
class TileScales {
  static constexpr TileShape kShape = Mainloop::kShape;
  static_assert(std::max(kShape.most_tokens(), kShape.rows()) <= kShape.threads());

 public:
  /// This part may come before the PDL wait.
  WOOTZ_DEVICE TileScales(const Sm90GemmParams& params, Tile tile) : p(params), e(params.epilogue), tile(tile) {
    if (!e.row_scales) return;
    const int64_t by_pairs = min(2 * int64_t{tile.first_pair} + threadIdx.x, e.spec.n - 1);
    row_scale = e.row_scales[kShape.dequantizes() ? by_pairs : own_row()];
  }

  WOOTZ_DEVICE bool any() const { return p.has_scales; }

  WOOTZ_DEVICE void load_inputs() {
    if (!any()) return;
    bias = e.bias ? reinterpret_cast<const uint16_t*>(e.bias)[own_row()] : 0;
    token_scale = e.load_token_scale(min(tile.first_token + static_cast<int>(threadIdx.x), p.tokens - 1));
  }

  /// A barrier must follow.
  WOOTZ_DEVICE void share() const {
    if (!any()) return;
    if (threadIdx.x < kShape.rows())
      shared<float2>(of_row(threadIdx.x)) = {row_scale * Mainloop::kFactor, e.upcast(bias)};
    if (threadIdx.x < p.config.tokens) shared<float>(of_token(threadIdx.x)) = token_scale;
  }

  WOOTZ_DEVICE PairScales of(int token, int pair) const {
    return {shared<float4>(of_row(2 * pair)), shared<float>(of_token(token))};
  }

 private:
  WOOTZ_DEVICE int64_t own_row() const {
    return min(row_of(e.spec, tile.first_pair + threadIdx.x / 2, threadIdx.x % 2), e.spec.n - 1);
  }

  // float2{scale, bias} for each row, and then a scale for each token.
  WOOTZ_DEVICE SharedAddress of_row(int row) const {
    return dynamic_shared_memory() + p.config.scales_offset + 8 * row;
  }
  WOOTZ_DEVICE SharedAddress of_token(int token) const { return of_row(kShape.rows()) + 4 * token; }

  const Sm90GemmParams& p;
  const Epilogue& e;
  const Tile tile;
  float row_scale = 1, token_scale = 1;
  uint32_t bias = 0;
};

/// Stages a tile of results in shared memory, which TMA stores during the next main loop.
template <class Mainloop>
class TmaEpilogue {
  static constexpr TileShape kShape = Mainloop::kShape;
  static constexpr int kCodes = kShape.rows() / 2;
  /// Whether a warpgroup that has plain results stores its own panel, while the others still multiply.
  static constexpr bool kOwnPanels = kShape.dequantizes() && kShape.is_persistent() && kShape.m_tiles == 1;

 public:
  WOOTZ_DEVICE TmaEpilogue(const Sm90GemmParams& params, Mainloop& mainloop, Tile tile)
      : p(params), e(params.epilogue), mainloop(mainloop), tile(tile) {}

  /// Where M tiles are tokens, a warp has whole lines, and need wait for no other to store them.
  WOOTZ_DEVICE static bool stores() {
    return (kOwnPanels ? threadIdx.x % wgmma::kThreads : (kShape.swapped() ? threadIdx.x : lane_index())) == 0;
  }

  WOOTZ_DEVICE void store(const TileScales<Mainloop>& scales) const {
    const bool by_group = kOwnPanels && !scales.any() && !e.activates() && !p.peers && !p.config.in_pipeline();
    const bool together = (kShape.swapped() && !by_group) || scales.any();
    const int group = threadIdx.x / wgmma::kThreads;
    auto sync_stagers = [&] { by_group ? sync_named(3 + group, wgmma::kThreads) : __syncwarp(); };
    const float out_scale = Mainloop::kFp8 ? e.load_out_scale() : 1;
    if (kShape.is_persistent() && stores()) await_stores();
    scales.share();
    mainloop.join_pairs();
    together || p.config.in_pipeline() ? sync_named(kShape.threads()) : sync_stagers();

    if (scales.any()) {
      mainloop.for_each([&](int token, int pair, float& first, float& second) {
        scales.of(mainloop.token + token, mainloop.pair + pair).apply(first, second);
      });
    }
    if (e.residual) add_residual();
    if (e.activates()) {
      with_fused_gate(e.gate.activation, [&](auto gate) {
        mainloop.for_each([&](int, int, float& first, float& second) { first = gate(first, second); });
      });
      makes_codes() ? stage_codes(1 / out_scale)
                    : stage<uint16_t>([&](float first, float) { return make_pair(e.out_dtype, first, 0); });
    } else {
      e.out_dtype == DType::float16 ? stage_pairs<Float16>() : stage_pairs<BFloat16>();
    }
    publish_shared();
    together ? sync_named(kShape.threads()) : sync_stagers();
    if (!stores()) return;
    if (by_group) return store_panel(group, 0, 4);
    if (!kOwnPanels || group == 0) p.peers ? start_sending() : start_copies();
  }

 private:
  WOOTZ_DEVICE bool makes_codes() const { return Mainloop::kFp8 && e.out_scale; }

  /// A 16-bit tile lies in panels, of a line of 128 bytes for each token.
  WOOTZ_DEVICE SharedAddress staging() const { return dynamic_shared_memory() + p.config.out_offset; }
  WOOTZ_DEVICE int panel_bytes() const {
    return (kShape.swapped() ? p.config.tokens : kShape.most_tokens()) * kRowBytes;
  }

  /// `own` is a thread's first place. Its byte and the one that is added have no bits in common.
  WOOTZ_DEVICE SharedAddress further(SharedAddress own, int token, int byte) const {
    return (own ^ byte % kRowBytes) + byte / kRowBytes * panel_bytes() + token * kRowBytes;
  }

  template <class Unit, class Convert>
  WOOTZ_DEVICE void stage(Convert unit_of) const {
    const unsigned byte = mainloop.pair * sizeof(Unit);
    SharedAddress own[2];
    for (int odd = 0; odd < 2; ++odd) {
      own[odd] =
          staging() + byte / kRowBytes * panel_bytes() + swizzled(mainloop.token + odd, byte / 16 % 8) + byte % 16;
    }
    mainloop.for_each([&](int token, int pair, float& first, float& second) {
      shared<Unit>(further(own[token % 2], token / 8 * 8, pair * sizeof(Unit))) = unit_of(first, second);
    });
  }

  /// In plain rows.
  WOOTZ_DEVICE void stage_codes(float inverse) const {
    const SharedAddress own = staging() + mainloop.token * kCodes + mainloop.pair;
    mainloop.for_each([&](int token, int pair, float& first, float&) {
      shared<uint8_t>(own + token * kCodes + pair) = make_e4m3_pair(first * inverse, 0);
    });
  }

  template <class T>
  WOOTZ_DEVICE void stage_pairs() const {
    if constexpr (kShape.swapped()) {
      stage<uint32_t>([](float first, float second) { return make_pair<T>(first, second); });
    } else {
      const SharedAddress own = staging() + swizzled(mainloop.token / 16 * 16 + lane_index() % 16, lane_index() / 16);
      mainloop.template for_each_square<T>([&](int token, int pair, const uint32_t(&square)[4]) {
        store_matrices(further(own, token, 4 * pair), square);
      });
    }
  }

  /// All loads come first, so that they are under way together.
  WOOTZ_DEVICE void add_residual() const {
    const int own_token = tile.first_token + mainloop.token, own_pair = tile.first_pair + mainloop.pair;
    const int tokens = min(p.tokens - own_token, p.config.tokens), pairs = static_cast<int>(e.spec.n / 2) - own_pair;
    const char* own = e.residual.row(own_token) + 4 * int64_t{own_pair};
    uint32_t loaded[kShape.m_tiles * kShape.width / 4];
    int i = 0;
    mainloop.template for_each</*kAll=*/true>([&](int token, int pair, float&, float&) {
      const auto* at = reinterpret_cast<const uint32_t*>(own + token * e.residual.strides[0]) + pair;
      loaded[i++] = token < tokens && pair < pairs ? *at : 0;
    });
    i = 0;
    mainloop.for_each([&](int, int, float& first, float& second) {
      first += e.upcast(loaded[i]), second += e.upcast(loaded[i] >> 16), ++i;
    });
  }

  WOOTZ_DEVICE void store_panel(int panel, int token, int pair_bytes) const {
    p.out.store(staging() + panel * panel_bytes() + token * kRowBytes,
                {tile.first_pair * pair_bytes + panel * kRowBytes, tile.first_token + token, 0, 0});
  }

  WOOTZ_DEVICE void start_copies() const {
    const int pair_bytes = e.activates() ? 2 : 4;
#pragma unroll
    for (int m_tile = 0; m_tile < (kShape.swapped() ? 1 : kShape.m_tiles); ++m_tile) {
      const int token = kShape.swapped() ? 0 : mainloop.token + m_tile * kWgmmaM;
      if (makes_codes()) {
        p.out.store(staging() + token * kCodes, {tile.first_pair / 4, tile.first_token + token, 0, 0});
        continue;
      }
#pragma unroll
      for (int panel = 0; panel < kShape.rows() / kBlockK; ++panel) {
        if (panel * kRowBytes >= kShape.rows() / 2 * pair_bytes) break;
        store_panel(panel, token, pair_bytes);
      }
    }
  }

  /// Panels lie in a Lamport buffer as they do here. A conversion never gives kEmpty, because its NaN is positive.
  WOOTZ_DEVICE void start_sending() const {
    const Round round = p.peers.round();
    const int first_panel = tile.first_pair * 4 / kRowBytes;
    const int panels = min(kShape.rows() / kBlockK, p.pairs * 4 / kRowBytes - first_panel);
#pragma unroll 1
    for (int i = 0; i < panels * (kShape.swapped() ? 1 : kShape.m_tiles); ++i) {
      const int panel = kShape.swapped() ? i : i / kShape.m_tiles;
      const int token = kShape.swapped() ? 0 : mainloop.token + i % kShape.m_tiles * kWgmmaM;
      const int tokens =
          min(kShape.swapped() ? p.config.tokens : kWgmmaM / wgmma::kWarps, p.tokens - tile.first_token - token);
      if (tokens <= 0) continue;
      p.peers.for_each_copy(round, first_panel + panel, [&](char* to) {
        store_bulk(to + (tile.first_token + token) * kRowBytes, staging() + panel * panel_bytes() + token * kRowBytes,
                   tokens * kRowBytes);
      });
    }
  }

  const Sm90GemmParams& p;
  const Epilogue& e;
  Mainloop& mainloop;
  const Tile tile;
};

// The split-K epilogue. It also takes results that are few, or that TMA cannot store.
//
// Of a cluster that splits K, block r finishes the accumulators of each slice's warps r, r + splits and so on. Every
// such warp puts its registers as they are into that block's shared memory. Then all warps there add them up in the
// order of ranks and slices, and store them. With few tokens the bound is one warp's latency, so addresses and scales
// are worked out during the waits, and residuals come into shared memory during the main loop.

template <class Mainloop>
class SplitKEpilogue {
  static constexpr TileShape kShape = Mainloop::kShape;
  static constexpr int kWarps = kShape.slice_warps(), kSlices = kShape.slices, kQuadBytes = kWarp * sizeof(float4);

 public:
  WOOTZ_DEVICE SplitKEpilogue(const Sm90GemmParams& params, Tile tile, int rank)
      : p(params), e(params.epilogue), tile(tile), rank(rank), splits(params.config.splits) {}

  /// Between the PDL wait and the main loop.
  WOOTZ_DEVICE void prepare(int warp) const {
    if (threadIdx.x == 0) reduced().arrive_expecting(owned() * (splits - 1) * kSlices * split_bytes());
    if (splits > 1 && !p.config.in_pipeline()) cluster::arrive();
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

  WOOTZ_DEVICE void store(Mainloop& mainloop, const TileScales<Mainloop>& scales, int warp) const {
    scales.share();
    scatter(mainloop, warp);
    const Share share = share_of(warp);
    if (p.pairs_become == PairsBecome::words) return finish<PairsBecome::words>(share, scales);
    if (p.pairs_become == PairsBecome::halves) return finish<PairsBecome::halves>(share, scales);
    if constexpr (Mainloop::kFp8) {
      if (p.pairs_become == PairsBecome::codes) return finish<PairsBecome::codes>(share, scales);
    }
    finish<PairsBecome::anything>(share, scales);
  }

 private:
  /// A warp takes every so many quads of one of the owned warps.
  struct Share {
    int source;
    SharedAddress from;
    int first, step, end;
  };

  /// A thread has a vector for each turn of `finish`.
  static constexpr int kResidualPitch = kShape.threads() * kVectorBytes;
  WOOTZ_DEVICE SharedAddress own_residuals() const {
    return dynamic_shared_memory() + p.config.residuals_offset + threadIdx.x * kVectorBytes;
  }

  WOOTZ_DEVICE int owned() const { return (kWarps - 1 - rank + splits) / p.splits; }

  WOOTZ_DEVICE Share share_of(int warp) const {
    const int index = warp / p.sharers, source = rank + index * splits;
    const int quads = index < owned() ? Mainloop::quads(source, p.tokens - tile.first_token, p.config.tokens) : 0;
    return {source, partials_of(index) + Mainloop::own_acc(), warp % p.sharers, p.sharers.value(), quads};
  }

  /// Calls `visit(i, place, exists)` for the four pairs of a share's two quads from `first` on.
  template <class Visit>
  WOOTZ_DEVICE void for_each_pair(const Share& share, int first, Visit visit) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int quad = first + i / 2 * share.step;
      const Place within = Mainloop::place(share.source, quad, i % 2);
      const Place at(tile.first_token + within.token, tile.first_pair + within.pair);
      visit(i, at, (quad < share.end) & (at.token < p.tokens) & (at.pair < p.pairs));
    }
  }

  // Shared memory holds [owned warps][ranks][slices][quads][lanes].
  WOOTZ_DEVICE int split_bytes() const {
    return kShape.m_tiles * (kShape.swapped() ? p.config.tokens : kShape.width) / 8 * kQuadBytes;
  }
  WOOTZ_DEVICE SharedAddress partials_of(int index) const {
    return dynamic_shared_memory() + p.config.out_offset + index * splits * kSlices * split_bytes();
  }

  WOOTZ_DEVICE Barrier reduced() const { return p.pipeline().reduced(); }

  WOOTZ_DEVICE void scatter(Mainloop& mainloop, int warp) const {
    if (splits > 1 && p.config.in_pipeline()) cluster::arrive();  // This block's pipeline is free.
    const int slice = kSlices > 1 ? warp / kWarps : 0, source = warp - slice * kWarps, owner = source % p.splits;
    SharedAddress to =
        partials_of(source / p.splits) + (rank * kSlices + slice) * split_bytes() + lane_index() * sizeof(float4);
    SharedAddress signal = reduced().address;
    if (owner != rank) to = cluster::remote(to, owner), signal = cluster::remote(signal, owner);
    pin(to), pin(signal);
    if (splits > 1) cluster::wait();
    if (splits == 1 && p.config.in_pipeline()) sync_named(kShape.threads());
    if (owner == rank) {
      mainloop.for_each_quad([&](int quad, float4 acc) { store_four(to + quad * kQuadBytes, acc); });
    } else {
      mainloop.for_each_quad([&](int quad, float4 acc) { cluster::send(to + quad * kQuadBytes, acc, signal); });
    }
  }

  template <class Unit, class Matrix>
  WOOTZ_DEVICE static Unit* unit_at(const Matrix& matrix, Place at) {
    return reinterpret_cast<Unit*>(matrix.data + int64_t{at.token} * static_cast<int>(matrix.strides[0])) + at.pair;
  }

  /// Two quads at a time, which are four pairs.
  template <PairsBecome kForm>
  WOOTZ_DEVICE void finish(const Share& share, const TileScales<Mainloop>& scales) const {
    constexpr bool kWords = kForm == PairsBecome::words, kHalves = kForm == PairsBecome::halves;
    constexpr bool kCodes = kForm == PairsBecome::codes;
    using Unit = std::conditional_t<kWords, uint32_t, std::conditional_t<kHalves, uint16_t, uint8_t>>;
    const float out_scale = kWords || kHalves ? 1 : e.load_out_scale();
    SharedAddress residuals = own_residuals();
    if (kWords) finish_copies();
    sync_named(kShape.threads());
    if (share.first >= share.end) return reduced().wait(0);
#pragma unroll 1
    for (int first = share.first; first < share.end; first += 2 * share.step) {
      const int step = first + share.step < share.end ? share.step : 0;
      Unit* to[4];
      for_each_pair(share, first, [&](int i, Place at, bool exists) {
        if constexpr (kForm != PairsBecome::anything) pin(to[i] = exists ? unit_at<Unit>(e.out, at) : nullptr);
      });
      PairScales factors[4];
      for (int i = 0; i < 4 && scales.any(); ++i) {
        const Place at = Mainloop::place(share.source, first + i / 2 * step, i % 2);
        factors[i] = scales.of(at.token, at.pair);
      }
      reduced().wait(0);

      float acc[4][2] = {};
      SharedAddress from = share.from + first * kQuadBytes;
#pragma unroll 1
      for (int left = splits; left > 0; --left) {
        for (int slice = 0; slice < kSlices; ++slice, from += split_bytes()) {
          for (int i = 0; i < 2; ++i) Mainloop::add_quad(acc[2 * i], acc[2 * i + 1], from + i * step * kQuadBytes);
        }
      }
      for (int i = 0; i < 4 && scales.any(); ++i) factors[i].apply(acc[i][0], acc[i][1]);
      if (kWords && e.residual) {
        const auto added = bit_cast<std::array<uint32_t, 4>>(uint4(shared<uint4>(residuals)));
        for (int i = 0; i < 8; ++i) acc[i / 2][i % 2] += e.upcast(added[i / 2] >> i % 2 * 16);
        residuals += kResidualPitch;
      }
      if constexpr (kHalves || kCodes) {
        with_fused_gate(e.gate.activation, [&](auto gate) {
          for (auto& pair : acc) pair[0] = gate(pair[0], pair[1]);
        });
      }
      for_each_pair(share, first, [&](int i, Place at, bool exists) {
        if constexpr (kCodes) {
          store_if(to[i], to[i], make_e4m3_pair(acc[i][0] * (1 / out_scale), 0));
        } else if constexpr (kWords || kHalves) {
          store_if(to[i], to[i], make_pair(e.out_dtype, acc[i][0], kWords ? acc[i][1] : 0));
        } else if (exists) {
          const auto columns = e.columns_of(at.pair);
          e.store(e.out.row(at.token), columns, acc[i][0], acc[i][1], {}, e.load_residual(at.token, columns),
                  out_scale);
        }
      });
    }
  }

  const Sm90GemmParams& p;
  const Epilogue& e;
  const Tile tile;
  const int rank, splits;
};

/// The `Output` of `consume_tiles`, by either of the two.
template <class Mainloop>
class Sm90Epilogue {
  static constexpr bool kMaySplit = !Mainloop::kShape.bare();

 public:
  /// A block's first holds its PDL wait.
  WOOTZ_DEVICE Sm90Epilogue(const Sm90GemmParams& params, const TileScheduler<Mainloop>& scheduler, int warp)
      : p(params), tile(scheduler.tile()), split(scheduler.split()), warp(warp), scales(params, tile) {
    if (scheduler.is_first()) p.pipeline().await_inputs(OwnLaunch{});
    scales.load_inputs();
    if constexpr (kMaySplit) {
      if (!by_tma(p)) SplitKEpilogue<Mainloop>(p, tile, split).prepare(warp);
    }
  }

  WOOTZ_DEVICE bool store(Mainloop& mainloop) const {
    if constexpr (kMaySplit) {
      if (!by_tma(p)) return SplitKEpilogue<Mainloop>(p, tile, split).store(mainloop, scales, warp), false;
    }
    return TmaEpilogue<Mainloop>(p, mainloop, tile).store(scales), true;
  }

  WOOTZ_DEVICE static bool stores(const Sm90GemmParams& p) { return by_tma(p) && TmaEpilogue<Mainloop>::stores(); }

 private:
  WOOTZ_DEVICE static bool by_tma(const Sm90GemmParams& p) {
    return Mainloop::kShape.slices == 1 && p.config.tma_store;
  }

  const Sm90GemmParams& p;
  const Tile tile;
  const int split, warp;
  TileScales<Mainloop> scales;
};

}  // namespace wootz
