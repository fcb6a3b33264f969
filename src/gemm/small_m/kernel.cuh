// The small-M GEMM: weights pass once through a pipeline in shared memory, on their way to `mma.sync`.
//
// For a few tokens the bound is the time to read the weights, so memory must never idle, not even between kernels. A
// block takes half an SM and fills its pipeline before the PDL wait, while its predecessor still multiplies in the
// other half. Weights are the 16-row operand, which wastes nothing on absent tokens. A producer moves the data, and up
// to 9 consumer warps each multiply one warp tile of 32 rows. K is split among warps and between the blocks of a
// cluster, whose partial sums meet in shared memory, so there is no workspace, no atomic and no second launch.
#pragma once

#include <array>

#include "core/divisor.h"
#include "core/view.h"
#include "device/cluster.cuh"
#include "device/copy.cuh"
#include "device/launch.cuh"
#include "device/mma.cuh"
#include "device/reduce.cuh"
#include "device/tma.cuh"
#include "epilogue/epilogue.h"
#include "epilogue/lamport.h"
#include "epilogue/norm.h"
#include "gemm/small_m/producer.cuh"
#include "gemm/warp_mma.cuh"

namespace wootz {

// An RMS norm inside the small-M kernel, for so few tokens that every block can afford its own.
//
// It is all latency, in which a warp takes several cycles for each instruction. So eight warps share it, however many
// multiply, and they work out their addresses before the PDL wait.

struct NormParams {
  View<const char> x;
  View<char> normalized;
  const char* weight;
  int vectors;  ///< Of a row.
  float inverse_width, eps, offset;
  Divisor split_lines, stage_lines;  ///< Unless warps have splits of their own, all of K counts as one.

  NormParams(const LinearArgs& args, const SmallMConfig& config)
      : x(bytes_of(args.x)),
        normalized(bytes_of(args.normalized)),
        weight(data_of<const char>(args.norm_weight)),
        vectors(static_cast<int>(args.spec.k / 8)),
        inverse_width(1.0f / args.spec.k),
        eps(static_cast<float>(args.eps)),
        offset(static_cast<float>(args.norm_offset)),
        split_lines(config.split_k_blocks ? config.split_k_blocks : kMostNormalizedColumns),
        stage_lines(config.depth * x_lines_of(args.spec) / (config.split_k_blocks ? config.k_warps : 1)) {}
};

template <class T, int kXLines>
class NormThread {
  static constexpr int kThreads = kNormWarps * kWarp, kKept = kMostNormalizedColumns / 8 / kThreads;
  static constexpr int kStride = kThreads * kVectorBytes;
  using Values = std::array<T, 8>;

 public:
  WOOTZ_DEVICE NormThread(SharedAddress memory, const NormParams& params, const SmallMConfig& config,
                          const BlockSpan& span, int thread)
      : p(params),
        span_(span),
        thread_(thread),
        waiting_(max(config.row_warps * config.k_warps * kWarp, kThreads)),
        x_(p.x.data + thread * kVectorBytes),
        weight_(p.weight + thread * kVectorBytes),
        squares_(memory + config.squares_offset) {
    for (int i = 0; i < kKept; ++i) {
      const int line = (thread + i * kThreads) / 8 - span.k_blocks.first * kXLines;
      const int within = line % p.split_lines,
                row = line / p.split_lines * p.stage_lines.value() + within % p.stage_lines;
      const SharedAddress stage = memory + config.resident_offset + within / p.stage_lines * config.resident_pitch;
      const bool own = line >= 0 && line < (span.k_blocks.end - span.k_blocks.first) * kXLines;
      pin(places_[i] = own ? stage + swizzled(row * span.tokens, thread % 8) : 0);
    }
    pin(x_), pin(weight_);
    warm_parameters(p);
  }

  /// After the PDL wait. The block's columns become resident.
  WOOTZ_DEVICE void run() const {
    if (thread_ < kThreads) normalize();
    sync_named<3>(waiting_);
  }

 private:
  static_assert(kMostNormalized == 2 && kNormWarps == 8);

  WOOTZ_DEVICE void normalize() const {
    constexpr uint32_t kOnes = kIsFloat16<T> ? 0x3C003C00 : 0x3F803F80;
    uint4 weights[kKept];
    for (int i = 0; i < kKept; ++i) weights[i] = load_vector_if(places_[i] && p.weight, weight_ + i * kStride, kOnes);
#pragma unroll 1
    for (int token = 0; token < span_.tokens; ++token) {
      uint4 vectors[kKept];
      for (int i = 0; i < kKept; ++i) {
        vectors[i] = load_vector_if(thread_ + i * kThreads < p.vectors, x_ + token * p.x.strides[0] + i * kStride, 0);
      }
      const float scale = rsqrtf(total(own_squares(vectors), token) * p.inverse_width + p.eps);
#pragma unroll
      for (int i = 0; i < kKept; ++i) {
        if (!places_[i]) continue;
        const auto values = bit_cast<Values>(vectors[i]), scales = bit_cast<Values>(weights[i]);
        const uint4 result =
            make_vector<T>([&](int j) { return float(values[j]) * scale * (float(scales[j]) + p.offset); });
        // A second token's rows are the odd ones.
        shared<uint4>(places_[i] ^ token * (kRowBytes + kVectorBytes)) = result;
        char* to = p.normalized.row(token) + thread_ * kVectorBytes + i * kStride;
        store_if(span_.first_warp_tile == 0, reinterpret_cast<float4*>(to), bit_cast<float4>(result));
      }
    }
  }

  WOOTZ_DEVICE float own_squares(const uint4 (&vectors)[kKept]) const {
    Squares squares;
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      if (i == kKept / 2 && p.vectors <= i * kThreads) break;
      squares.add<8>(bit_cast<Values>(vectors[i]));
    }
    return squares.sum();
  }

  /// In the order of `block_reduce`.
  WOOTZ_DEVICE float total(float own, int token) const {
    const SharedAddress acc = squares_ + token * kNormWarps * sizeof(float);
    own = warp_reduce(own, Sum{});
    if (lane_index() == 0) shared<float>(acc + thread_ / kWarp * sizeof(float)) = own;
    sync_named<2>(kThreads);
    const float4 a = shared<float4>(acc), b = shared<float4>(acc + sizeof(float4));
    return ((a.x + b.x) + (a.z + b.z)) + ((a.y + b.y) + (a.w + b.w));
  }

  const NormParams& p;
  const BlockSpan& span_;
  const int thread_, waiting_;
  const char *x_, *weight_;
  const SharedAddress squares_;
  SharedAddress places_[kKept];  ///< Of the first token's vectors, or 0 for those of another block.
};

template <class Producer>
struct SmallMParams {
  Producer producer;
  SmallMConfig config;
  Epilogue epilogue;
  BlockScales scales;
  NormParams norm;
  PairsBecome pairs_become;
  int tokens, token_blocks, k_blocks;
  int cluster_shift;                     ///< Sizes are powers of two, and a division would delay the first loads.
  int fewest_warp_tiles, fuller_groups;  ///< The first so many groups have one more.
  LamportBuffer peers;                   ///< If there is any, words go there and are not stored.

  SmallMParams(const LinearArgs& args, const SmallMConfig& config)
      : producer(args, config),
        config(config),
        epilogue(args),
        scales(args),
        norm(args, config),
        pairs_become(form_of_results(args)),
        tokens(static_cast<int>(args.x.shape[0])),
        token_blocks(ceil_div(tokens, config.block_tokens)),
        k_blocks(static_cast<int>(k_blocks_of(args.spec))),
        cluster_shift(std::countr_zero(static_cast<unsigned>(config.cluster))),
        fewest_warp_tiles(static_cast<int>(warp_tiles_of(args.spec) / config.groups)),
        fuller_groups(static_cast<int>(warp_tiles_of(args.spec) % config.groups)),
        peers(args.reduce) {}

  /// For so many blocks of tokens.
  Grid grid(int64_t count) const {
    const int warps = std::max(config.row_warps * config.k_warps, config.resident_pitch ? kNormWarps : 0);
    return {.blocks = count * config.groups * config.cluster,
            .threads = (warps + (scales ? 1 : 0)) * kWarp + Producer::kThreads,
            .shared_memory = config.shared_memory,
            .cluster = config.cluster};
  }
};

/// One block's work, and the steps that its warps take.
template <class Cta, class Loader, class Producer, int kTokenTiles, bool kNormalizes = false>
class SmallMGemm {
  using Accumulators = float[2][kTokenTiles][4];
  static constexpr int kTurn =
      k_blocks_per_turn(Loader::kSmallTiles, (kTokenTiles * kTileTokens), Producer::kFixedSplits);
  static constexpr int kTileBytes = Loader::kTileBytes;
  static constexpr int kXLines = Loader::kXLines;
  static constexpr bool kFp8X = sizeof(typename Loader::Operand) == 1;
  static constexpr bool kSends =
      Producer::kTma && !Producer::kFixedSplits && !kNormalizes && kTokenTiles * kTileTokens <= kSomeTokens;
  using Normalizer = NormThread<std::conditional_t<kNormalizes, typename Loader::Operand, BFloat16>, kXLines>;

 public:
  /// It has one of the config's groups of warp tiles.
  WOOTZ_DEVICE SmallMGemm(Cta cta, const SmallMParams<Producer>& params, int group, int first_token, int tokens)
      : cta(cta),
        p(params),
        config(params.config),
        pipeline{params.config.pipeline, cta.shared_memory()},
        shift(Producer::kTma ? p.cluster_shift : 0),
        rank(cta.index() & ((1 << shift) - 1)),
        warp_tile_share(kWarpTilePairs >> shift) {
    span.first_token = first_token, span.tokens = tokens, span.rank = rank;
    span.first_warp_tile = group * p.fewest_warp_tiles + min(group, p.fuller_groups);
    span.warp_tiles = p.fewest_warp_tiles + (group < p.fuller_groups);

    auto first_k_block = [&](int split) { return p.k_blocks * split >> shift; };
    span.k_blocks = {first_k_block(rank), first_k_block(rank + 1), config.depth};
  }

  WOOTZ_DEVICE void run() const {
    const int warp = warp_index();
    if (warp == 0) init_barriers();
    cta.sync();
    if (clustered()) cluster::arrive();
    if (!Producer::kTma || span.k_blocks.releases_at_once(config.release_k_blocks)) cta.release();
    if (warp < consumers()) return consume(warp);
    const int producer_warps = Producer::kThreads / kWarp + block_scaled();
    if (kNormalizes && warp >= consumers() + producer_warps) {
      const Normalizer normalizer(cta.shared_memory(), p.norm, config, span, threadIdx.x - producer_warps * kWarp);
      cta.wait();
      normalizer.run();
    } else if (block_scaled() && warp == consumers() + Producer::kThreads / kWarp) {
      load_scales<Loader>(cta, p.scales, p.epilogue.spec, config, span);
    } else {
      p.producer.template run<!kNormalizes>(cta, config, span, threadIdx.x - consumers() * kWarp);
    }
    if (clustered()) cluster::wait();
  }

 private:
  WOOTZ_DEVICE int share_of(unsigned pair) const { return (pair << shift) / kWarpTilePairs; }
  WOOTZ_DEVICE bool clustered() const { return shift > 0; }
  WOOTZ_DEVICE bool block_scaled() const { return Loader::kGroupScales || (Loader::kFp8 && p.scales); }
  WOOTZ_DEVICE int consumers() const { return config.row_warps * config.k_warps; }

  // Partial sums are float2[splits][tokens][own pairs], from the warps of the cluster that share a warp tile.
  WOOTZ_DEVICE int splits() const { return config.k_warps << shift; }
  WOOTZ_DEVICE int token_pitch() const { return span.warp_tiles * warp_tile_share * sizeof(float2); }
  WOOTZ_DEVICE int split_pitch() const { return span.tokens * token_pitch(); }

  WOOTZ_DEVICE SharedAddress partial_sum(int split, int token, int own_pair) const {
    return cta.shared_memory() + config.partials_offset + split * split_pitch() + token * token_pitch() +
           own_pair * sizeof(float2);
  }

  WOOTZ_DEVICE void init_barriers() const {
    pipeline.init(Producer::kArrivals + (block_scaled() ? kWarp : 0), span.warp_tiles * config.k_warps);
    if (clustered()) {
      if (lane_index() == 0) {
        pipeline.reduced().init(1);
        pipeline.reduced().arrive_expecting(splits() * split_pitch());
      }
    }
    if constexpr (Producer::kTma) publish_barriers();
  }

  /// All that can be is worked out before the PDL wait: what follows it is on the chain's critical path.
  WOOTZ_DEVICE void consume(int warp) const {
    const Epilogue& e = p.epilogue;
    const int warp_tile = warp / config.k_warps, k_warp = warp % config.k_warps;
    SharedAddress send_to[2], signal[2];
    for (int tile = 0; tile < 2; ++tile) {
      const int pair = 8 * tile + lane_index() / 4;
      send_to[tile] = partial_sum(rank * config.k_warps + k_warp, lane_index() % 4 * 2,
                                  warp_tile * warp_tile_share + (pair & (warp_tile_share - 1)));
      if (clustered()) {
        send_to[tile] = cluster::remote(send_to[tile], share_of(pair));
        signal[tile] = cluster::remote(pipeline.reduced().address, share_of(pair));
      }
      pin(send_to[tile]);
    }

    // In the epilogue a thread has one row pair, and every `token_step`th token.
    const int own_pairs = span.warp_tiles * warp_tile_share, own_pair = threadIdx.x % own_pairs;
    const int pair = (span.first_warp_tile + share_of(own_pair)) * kWarpTilePairs + rank * warp_tile_share +
                     (own_pair & (warp_tile_share - 1));
    const int token_step = consumers() * kWarp / own_pairs;
    int token = threadIdx.x < token_step * own_pairs ? threadIdx.x / own_pairs : span.tokens;
    auto columns = e.columns_of(pair);
    SharedAddress gather_from = partial_sum(0, token, own_pair);
    char* out = e.out.row(span.first_token + token);
    auto row_scales = Loader::kFp8 || Loader::kGroupScales ? e.load_row_scales(pair) : Epilogue::Pair{1, 1};
    if constexpr (Loader::kTiled && Loader::kRowScales)
      row_scales = bit_cast<Epilogue::Pair>(float2(reinterpret_cast<const float2*>(e.row_scales)[pair]));
    pin(columns.side[0]), pin(columns.side[1]), pin(gather_from), pin(out);

    if (clustered()) cluster::wait();
    warm_parameters(e);
    if constexpr (kNormalizes) {
      const Normalizer normalizer(cta.shared_memory(), p.norm, config, span, threadIdx.x);
      pipeline.await_inputs(cta);
      normalizer.run();
    } else {
      pipeline.await_inputs(cta);
    }
    const auto bias = e.load_bias(pair);
    const int first_own_token = span.first_token + min(token, span.tokens - 1);
    auto residual = e.load_residual(first_own_token, columns);
    float token_scale = e.load_token_scale(first_own_token);

    Accumulators acc = {};
    if (warp_tile < span.warp_tiles) multiply_needed(acc, warp_tile, k_warp);

    const bool sends = kSends && p.peers;
    const Round round = sends ? p.peers.round() : Round{};
    // A lone block puts its sums where the pipeline was.
    if (!clustered()) sync_named(consumers() * kWarp);
    if (warp_tile < span.warp_tiles) scatter(acc, send_to, signal);
    clustered() ? pipeline.reduced().wait(0) : sync_named(consumers() * kWarp);

    auto finish = [&](auto store) {
#pragma unroll 1
      for (; token < span.tokens; token += token_step) {
        const float2 sum = gather(gather_from);
        auto biased = [&](float own, int side) {
          return fmaf(own, row_scales.side[side] * Loader::kFactor * token_scale, e.upcast(bias.side[side]));
        };
        store(biased(sum.x, 0), biased(sum.y, 1));
        if (token + token_step >= span.tokens) break;
        residual = e.load_residual(span.first_token + token + token_step, columns);
        token_scale = e.load_token_scale(span.first_token + token + token_step);
        gather_from += token_step * token_pitch();
        out += token_step * e.out.strides[0];
      }
    };
    if (sends) {
      return finish([&](float first, float second) {
        p.peers.send(round, token, 4 * pair, make_pair(e.out_dtype, first, second));
      });
    }
    if (Producer::kTma && p.pairs_become == PairsBecome::words) {
      return finish([&](float first, float second) {
        auto value = [&](float sum, int side) { return sum + e.upcast(residual.side[side]); };
        store_if(columns.side[0] >= 0, reinterpret_cast<uint32_t*>(out) + pair,
                 make_pair(e.out_dtype, value(first, 0), value(second, 1)));
      });
    }
    if (Producer::kTma && p.pairs_become == PairsBecome::halves) {
      return with_fused_gate(e.gate.activation, [&](auto gate) {
        finish([&](float first, float second) {
          store_if(columns.side[0] >= 0, reinterpret_cast<uint16_t*>(out) + pair,
                   make_pair(e.out_dtype, gate(first, second), 0));
        });
      });
    }
    const float out_scale = e.load_out_scale();
    finish([&](float first, float second) { e.store(out, columns, first, second, {}, residual, out_scale); });
  }

  /// With small tiles the tensor cores are the bound from 17 tokens on, so absent tiles of tokens are skipped.
  template <int kTiles = kTokenTiles>
  WOOTZ_DEVICE void multiply_needed(Accumulators& acc, int warp_tile, int k_warp) const {
    if constexpr (Loader::kSmallTiles && kTiles > 2 && kTiles - 1 > kTokenTiles / 2) {
      if (span.tokens <= (kTiles - 1) * kTileTokens) return multiply_needed<kTiles - 1>(acc, warp_tile, k_warp);
    }
    multiply<kTiles>(acc, warp_tile, k_warp);
  }

  template <int kTiles>
  WOOTZ_DEVICE void multiply(Accumulators& acc, int warp_tile, int k_warp) const {
    auto k_block_of = [&](int turn) {
      return Producer::kFixedSplits ? k_warp * kTurn + turn : turn * config.k_warps + k_warp;
    };
    const int weights_at = warp_tile * config.warp_tile_pitch + k_block_of(0) * kTileBytes;
    int x_at[kTurn][kTiles];
    for (int turn = 0; turn < kTurn; ++turn) {
      for (int i = 0; i < kTiles; ++i) {
        // Lanes past the last token repeat it.
        const int token = min(i * kTileTokens + addressed_token<Loader>(), span.tokens - 1);
        x_at[turn][i] = x_offset<Loader>(k_block_of(turn) * kXLines, config.block_tokens, token);
      }
    }
    const StagedScales<Loader> staged{config};
    const int row_scales_at = staged.of_weight(warp_tile, k_warp, lane_index() / 4 * 2);
    const int token_scales_at = staged.of_x(k_warp, lane_index() % 4 * 2);

    SharedAddress resident = cta.shared_memory() + config.resident_offset;
    auto take_turn = [&](SharedAddress stage, int turn) {
      const SharedAddress x = kNormalizes ? resident : stage + config.x_offset;
      // With more than a few of them, there are no registers for all the addresses.
      constexpr bool kKept =
          (Loader::kTiled && !kIsBulky<Loader>) || kTiles * kXLines <= (Loader::kFp8 || kIsBulky<Loader> ? 2 : 4);
      auto address = [&](int i, int bits) -> SharedAddress {
        if constexpr (kKept) return x + (x_at[turn][i] ^ bits);
        return min(x + x_at[turn][0] + i * kTileTokens * kRowBytes, x + x_at[turn][kTiles - 1]) ^ bits;
      };
      const SharedAddress weights = stage + weights_at + (k_block_of(turn) - k_block_of(0)) * kTileBytes;
      float2 w[2];
      for (int tile = 0; Loader::kFp8 && tile < 2; ++tile)
        w[tile] = load_two_or_ones(block_scaled(), stage + row_scales_at + tile * 16 * 4);
      auto promote = [&](int i, const float(&partial)[2][4]) {
        const bool any = p.scales.x && i * kTileTokens < span.tokens;
        const float2 x = kFp8X ? load_two_or_ones(any, stage + token_scales_at + i * kTileTokens * 4) : float2{1, 1};
        // Products of the two scales would be kept for the K block's other half, in as many registers as `acc`.
        for (int j = 0; j < 8; ++j)
          acc[j / 4][i][j % 4] += partial[j / 4][j % 4] * (j % 2 ? x.y : x.x) * (j / 2 % 2 ? w[j / 4].y : w[j / 4].x);
      };
      mma_k_block<kTiles>(acc, Loader(weights, stage + staged.of_groups(warp_tile, k_warp)), address, promote);
    };

    PipelineState at;
    int left = span.k_blocks.end - span.k_blocks.first - k_warp;
#pragma unroll 1
    for (; left > (kTurn - 1) * config.k_warps;
         left -= config.depth, resident += config.resident_pitch, pipeline.advance(at)) {
      pipeline.full(at.slot).wait(at.parity);
#pragma unroll
      for (int turn = 0; turn < kTurn; ++turn) take_turn(pipeline.stage(at.slot), turn);
      pipeline.release(at.slot);
    }
    // Only the last stage can be short, and nobody waits for its slot.
    if (kTurn > 1 && left > 0) {
      pipeline.full(at.slot).wait(at.parity);
      take_turn(pipeline.stage(at.slot), 0);
    }
  }

  /// Hands each partial sum to the block that finishes it.
  WOOTZ_DEVICE void scatter(const Accumulators& acc, const SharedAddress (&to)[2],
                            const SharedAddress (&signal)[2]) const {
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
      const int further = i / 2 * kTileTokens + i % 2;
      if (lane_index() % 4 * 2 + further >= span.tokens) continue;
      for (int tile = 0; tile < 2; ++tile) {
        const float2 sum = {acc[tile][i / 2][i % 2], acc[tile][i / 2][i % 2 + 2]};
        if (clustered()) {
          cluster::send(to[tile] + further * token_pitch(), sum, signal[tile]);
        } else {
          shared<float2>(to[tile] + further * token_pitch()) = sum;
        }
      }
    }
  }

  /// Adds the splits in their order. Loading them in batches pays shared memory's latency once.
  WOOTZ_DEVICE float2 gather(SharedAddress from) const {
    constexpr int kBatch = 4;
    float2 sum = {};
#pragma unroll 1
    for (int left = splits(); left > 0; left -= kBatch) {
      float2 values[kBatch];
      for (int i = 0; i < kBatch; ++i, from += split_pitch()) values[i] = i < left ? shared<float2>(from) : float2{};
      for (const float2& value : values) sum = {sum.x + value.x, sum.y + value.y};
    }
    return sum;
  }

  const Cta cta;
  const SmallMParams<Producer>& p;
  const SmallMConfig& config;
  const Pipeline pipeline;
  const int shift, rank;      ///< In a cluster of 2^shift blocks.
  const int warp_tile_share;  ///< Each of them finishes so many pairs of every warp tile.
  BlockSpan span;
};

/// With few tokens, two blocks must fit in an SM's registers, and a small kernel beside them. They never do with a
/// producer of four warps.
template <class Loader, class Producer, int kTokenTiles>
constexpr int small_m_registers() {
  constexpr bool kNeedy = Loader::kFp8 || Loader::kGroupScales || kIsBulky<Loader>;
  if (kTokenTiles > (kIsBulky<Loader> && !Producer::kTma ? 2 : 4)) return 168;
  if (!Producer::kTma || (kNeedy && kTokenTiles > 2)) return 128;
  return kNeedy || kTokenTiles > 2 ? 96 : 88;
}

template <class Loader, class Producer, int kTokenTiles, bool kNormalizes>
__global__ void __maxnreg__((small_m_registers<Loader, Producer, kTokenTiles>()))
    small_m_kernel(const __grid_constant__ SmallMParams<Producer> p) {
  constexpr bool kFew = kTokenTiles * kTileTokens <= kSomeTokens;
  const OwnLaunch cta;
  // Neighbours in the grid share their weights through L2.
  const int tile = cta.index() >> (Producer::kTma ? p.cluster_shift : 0);
  const int first_token = kFew ? 0 : tile % p.token_blocks * p.config.block_tokens;
  SmallMGemm<OwnLaunch, Loader, Producer, kTokenTiles, kNormalizes>(
      cta, p, kFew ? tile : tile / p.token_blocks, first_token, min(p.tokens - first_token, p.config.block_tokens))
      .run();
}

/// Picks the instantiation, for blocks of up to kMostTokens.
template <class Loader, class Producer, int kMostTokens = kManyTokens>
void launch_small_m(Context& context, const LinearArgs& args, const SmallMConfig& config) {
  const SmallMParams<Producer> params(args, config);
  auto run = [&]<int kTokens, bool kNormalizes = false>() {
    launch<small_m_kernel<Loader, Producer, kTokens / kTileTokens, kNormalizes>>(
        context, params.grid(params.token_blocks), params);
  };
  if constexpr (Producer::kTma && sizeof(typename Loader::Operand) == 2 && !Loader::kGroupScales) {
    if (config.resident_pitch) return run.template operator()<kTileTokens, true>();
  }
  if (config.block_tokens <= kTileTokens) return run.template operator()<kTileTokens>();
  if constexpr (kMostTokens > kFewTokens) {
    if (config.block_tokens > kSomeTokens) return run.template operator()<kManyTokens>();
    if (config.block_tokens > kFewTokens) return run.template operator()<kSomeTokens>();
  }
  run.template operator()<kFewTokens>();
}

/// `Producer<Loader>` fills the pipeline, and `device` has the features that it comes with.
template <template <class> class Producer>
void run_small_m(Context& context, const LinearArgs& args, const DeviceInfo& device) {
  const SmallMConfig config = choose_small_m_config(args.spec, args.x.shape[0], device, Neighbours::of(args));
  with_loader(args.spec, args.x.dtype,
              [&]<class Loader>() { launch_small_m<Loader, Producer<Loader>>(context, args, config); });
}

}  // namespace wootz
