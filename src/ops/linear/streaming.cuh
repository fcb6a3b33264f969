// The streaming product: weights pass once through a ring in shared memory, on their way to `mma.sync`.
//
// For a few tokens the bound is the time to read the weights, so memory must never idle, not even between kernels.
// A block takes half an SM and fills its ring before the dependency wait, while its predecessor still multiplies in
// the other half. Weights are the 16-row operand, which wastes nothing on absent tokens. A feed moves the data, and
// up to 8 consumer warps each multiply one strip of 32 rows. K is split among warps and between the two blocks of a
// cluster, whose sums meet in shared memory, so there is no workspace, no atomic and no second launch.
#pragma once

#include "core/launch.cuh"
#include "device/bulk_copy.cuh"
#include "device/cluster.cuh"
#include "device/pdl.cuh"
#include "ops/linear/epilogue.h"
#include "ops/linear/formats.cuh"

namespace wootz {

/// A block's part of the product.
struct BlockSpan {
  int first_token, tokens;
  int first_strip, strips;
  int first_chunk, end_chunk;
};

/// The ring of stages, and the barriers that pass each between the feed and the consumers.
struct Ring {
  const Tiling& tiling;

  WOOTZ_DEVICE SharedAddress stage(int slot) const { return dynamic_shared_memory() + slot * tiling.stage_bytes; }
  WOOTZ_DEVICE Barrier summed() const { return barrier(0); }
  WOOTZ_DEVICE Barrier filled(int slot) const { return barrier(2 * slot + 1); }
  WOOTZ_DEVICE Barrier drained(int slot) const { return barrier(2 * slot + 2); }

  WOOTZ_DEVICE Barrier barrier(int i) const {
    return {dynamic_shared_memory() + tiling.barriers_offset + i * Barrier::kBytes};
  }

  /// A feed's loop. The first lap's weights are requested before the dependency wait if they are at rest.
  template <class Weights, class Waiting, class X>
  WOOTZ_DEVICE void fill(const BlockSpan& span, bool at_rest, Weights copy_weights, Waiting before_wait,
                         X copy_x) const {
    int early_end = span.first_chunk;
#pragma unroll 1
    for (int slot = 0; at_rest && slot < tiling.stages && early_end < span.end_chunk;
         ++slot, early_end += tiling.depth) {
      copy_weights(slot, early_end);
    }
    before_wait(early_end);
    pdl::wait();

    RingCursor at;
    int chunk = span.first_chunk;
#pragma unroll 1
    for (; chunk < early_end; chunk += tiling.depth, at.advance(tiling.stages)) copy_x(at.slot, chunk);
#pragma unroll 1
    for (; chunk < span.end_chunk; chunk += tiling.depth, at.advance(tiling.stages)) {
      drained(at.slot).wait(at.parity ^ 1);
      copy_weights(at.slot, chunk);
      copy_x(at.slot, chunk);
    }
  }
};

template <class Format, class Feed>
struct StreamingParams {
  Feed feed;
  Tiling tiling;
  Epilogue<typename Format::Value> epilogue;
  const float2* row_scales;
  int tokens, token_blocks, strips, chunks;
};

/// One block's work, and the steps that its warps take.
template <class Format, class Feed, int kTokenTiles, int kCluster>
class StreamingBlock {
  using T = typename Format::Value;
  using Sums = float[2][kTokenTiles][4];
  static constexpr bool kFew = kTokenTiles * kTileTokens <= kFewTokens;
  static constexpr int kTurn = chunks_per_turn(Format::kQuantized, kTokenTiles* kTileTokens);
  static constexpr int kChunkBytes = chunk_bytes(Format::kQuantized);
  /// Each block of the cluster finishes so many pairs of every strip.
  static constexpr int kOwnPairs = kStripPairs / kCluster;

 public:
  WOOTZ_DEVICE explicit StreamingBlock(const StreamingParams<Format, Feed>& params)
      : p(params), tiling(params.tiling), ring{params.tiling}, rank(blockIdx.x % kCluster) {
    // Neighbours in the grid share their weights through L2.
    const int tile = blockIdx.x / kCluster, group = kFew ? tile : tile / p.token_blocks;
    span.first_token = kFew ? 0 : tile % p.token_blocks * tiling.block_tokens;
    span.tokens = min(p.tokens - span.first_token, tiling.block_tokens);

    const int fewest = p.strips / tiling.groups, extra = p.strips % tiling.groups;
    span.first_strip = group * fewest + min(group, extra);
    span.strips = fewest + (group < extra);

    const int share = ceil_div(p.chunks, kCluster);
    span.first_chunk = rank * share;
    span.end_chunk = min(span.first_chunk + share, p.chunks);
  }

  WOOTZ_DEVICE void run() const {
    const int warp = warp_index();
    if (warp == 0) init_barriers();
    __syncthreads();
    if constexpr (kCluster > 1) cluster::announce_start();
    pdl::release();
    if (warp < consumers()) return consume(warp);
    p.feed.run(ring, span, threadIdx.x - consumers() * kWarp);
    if constexpr (kCluster > 1) cluster::await_start();
  }

 private:
  WOOTZ_DEVICE int consumers() const { return tiling.row_warps * tiling.k_warps; }

  // Partial sums are float2[parts][tokens][own pairs], with a part from each warp of the cluster that shares a strip.
  WOOTZ_DEVICE int parts() const { return kCluster * tiling.k_warps; }
  WOOTZ_DEVICE int token_pitch() const { return span.strips * kOwnPairs * sizeof(float2); }
  WOOTZ_DEVICE int part_pitch() const { return span.tokens * token_pitch(); }

  WOOTZ_DEVICE SharedAddress partial_sum(int part, int token, int own_pair) const {
    return dynamic_shared_memory() + tiling.sums_offset + part * part_pitch() + token * token_pitch() +
           own_pair * sizeof(float2);
  }

  WOOTZ_DEVICE void init_barriers() const {
    if (const int slot = lane_index(); slot < tiling.stages) {
      ring.filled(slot).init(Feed::kArrivals);
      ring.drained(slot).init(span.strips * tiling.k_warps);
    }
    if constexpr (kCluster > 1) {
      if (lane_index() == 0) {
        ring.summed().init(1);
        ring.summed().arrive_expecting(parts() * part_pitch());
      }
    }
    if constexpr (Feed::kBulk) publish_barriers();
  }

  /// All that can be is worked out before the dependency wait: what follows it is on the chain's critical path.
  WOOTZ_DEVICE void consume(int warp) const {
    const int strip = warp / tiling.k_warps, k_warp = warp % tiling.k_warps;
    SharedAddress send_to[2], signal[2];
    for (int tile = 0; tile < 2; ++tile) {
      const int pair = 8 * tile + lane_index() / 4;
      send_to[tile] =
          partial_sum(rank * tiling.k_warps + k_warp, lane_index() % 4 * 2, strip * kOwnPairs + pair % kOwnPairs);
      if constexpr (kCluster > 1) {
        send_to[tile] = cluster::remote(send_to[tile], pair / kOwnPairs);
        signal[tile] = cluster::remote(ring.summed().address, pair / kOwnPairs);
      }
      pin(send_to[tile]);
    }

    // In the epilogue a thread has one row pair, and every `token_step`th token.
    const int own_pairs = span.strips * kOwnPairs, own_pair = threadIdx.x % own_pairs;
    const int pair = (span.first_strip + own_pair / kOwnPairs) * kStripPairs + rank * kOwnPairs + own_pair % kOwnPairs;
    const int token_step = consumers() * kWarp / own_pairs;
    int token = threadIdx.x < token_step * own_pairs ? threadIdx.x / own_pairs : span.tokens;
    auto columns = p.epilogue.columns_of(pair);
    SharedAddress gather_from = partial_sum(0, token, own_pair);
    char* out = p.epilogue.out.row(span.first_token + token);
    float2 scales = {1, 1};
    if constexpr (Format::kQuantized) {
      scales = {p.row_scales[pair].x * nvfp4::kUnpackedScale, p.row_scales[pair].y * nvfp4::kUnpackedScale};
    }
    pin(columns.side[0]), pin(columns.side[1]), pin(gather_from), pin(out);

    if constexpr (kCluster > 1) cluster::await_start();
    pdl::wait();
    const auto bias = p.epilogue.load_bias(pair);
    auto residual = p.epilogue.load_residual(span.first_token + min(token, span.tokens - 1), columns);

    Sums sums = {};
    if (strip < span.strips) multiply(sums, strip, k_warp);

    // A lone block puts its sums where the ring was.
    if constexpr (kCluster == 1) sync_some(consumers() * kWarp);
    if (strip < span.strips) scatter(sums, send_to, signal);
    kCluster == 1 ? sync_some(consumers() * kWarp) : ring.summed().wait(0);

#pragma unroll 1
    for (; token < span.tokens; token += token_step) {
      const float2 sum = gather(gather_from);
      p.epilogue.store(out, columns, sum.x * scales.x, sum.y * scales.y, bias, residual);
      if (token + token_step >= span.tokens) break;
      residual = p.epilogue.load_residual(span.first_token + token + token_step, columns);
      gather_from += token_step * token_pitch();
      out += token_step * p.epilogue.out.strides[0];
    }
  }

  WOOTZ_DEVICE void multiply(Sums& sums, int strip, int k_warp) const {
    const int weights_at = (strip * tiling.depth + k_warp) * kChunkBytes;
    int x_at[kTurn][kTokenTiles];
    for (int turn = 0; turn < kTurn; ++turn) {
      for (int i = 0; i < kTokenTiles; ++i) {
        // Lanes past the last token repeat it.
        const int token = min(i * kTileTokens + lane_index() / 4, span.tokens - 1);
        x_at[turn][i] =
            tiling.x_offset + operand_offset((turn * tiling.k_warps + k_warp) * tiling.block_tokens + token, 0);
      }
    }

    auto multiply_chunk = [&](SharedAddress stage, int turn) {
      const Format weights(stage + weights_at + turn * tiling.k_warps * kChunkBytes);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint4 a[2][2];
        for (int tile = 0; tile < 2; ++tile) weights.operands(a[tile], tile, half);
#pragma unroll
        for (int i = 0; i < kTokenTiles; ++i) {
          const uint4 b = shared<uint4>(stage + (x_at[turn][i] ^ half * 16));
          for (int tile = 0; tile < 2; ++tile) mma<T>(sums[tile][i], a[tile][0], b.x, b.y);
          for (int tile = 0; tile < 2; ++tile) mma<T>(sums[tile][i], a[tile][1], b.z, b.w);
        }
      }
    };

    RingCursor at;
    int left = span.end_chunk - span.first_chunk - k_warp;
#pragma unroll 1
    for (; left > (kTurn - 1) * tiling.k_warps; left -= tiling.depth, at.advance(tiling.stages)) {
      ring.filled(at.slot).wait(at.parity);
#pragma unroll
      for (int turn = 0; turn < kTurn; ++turn) multiply_chunk(ring.stage(at.slot), turn);
      __syncwarp();
      if (lane_index() == 0) ring.drained(at.slot).arrive();
    }
    // Only the last stage can be short, and nobody waits for its slot.
    if (kTurn > 1 && left > 0) {
      ring.filled(at.slot).wait(at.parity);
      multiply_chunk(ring.stage(at.slot), 0);
    }
  }

  /// Hands each partial sum to the block that finishes it.
  WOOTZ_DEVICE void scatter(const Sums& sums, const SharedAddress (&to)[2], const SharedAddress (&signal)[2]) const {
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
      const int further = i / 2 * kTileTokens + i % 2;
      if (lane_index() % 4 * 2 + further >= span.tokens) continue;
      for (int tile = 0; tile < 2; ++tile) {
        const float2 sum = {sums[tile][i / 2][i % 2], sums[tile][i / 2][i % 2 + 2]};
        if constexpr (kCluster > 1) {
          cluster::send(to[tile] + further * token_pitch(), sum, signal[tile]);
        } else {
          shared<float2>(to[tile] + further * token_pitch()) = sum;
        }
      }
    }
  }

  /// Adds the parts in their order. Loading them in batches pays shared memory's latency once.
  WOOTZ_DEVICE float2 gather(SharedAddress from) const {
    constexpr int kBatch = 4;
    float2 sum = {};
#pragma unroll 1
    for (int left = parts(); left > 0; left -= kBatch) {
      float2 values[kBatch];
      for (int i = 0; i < kBatch; ++i, from += part_pitch()) values[i] = i < left ? shared<float2>(from) : float2{};
      for (const float2& value : values) sum = {sum.x + value.x, sum.y + value.y};
    }
    return sum;
  }

  const StreamingParams<Format, Feed>& p;
  const Tiling& tiling;
  const Ring ring;
  const int rank;
  BlockSpan span;
};

/// With few tokens, two blocks must fit in an SM's registers, and a small kernel beside them.
template <class Format, class Feed, int kTokenTiles, int kCluster>
__global__ void __maxnreg__(kTokenTiles > 2 ? 168 : 88)
    streaming_kernel(const __grid_constant__ StreamingParams<Format, Feed> params) {
  StreamingBlock<Format, Feed, kTokenTiles, kCluster>(params).run();
}

template <class Format, class Feed, int kTokenTiles, int kCluster>
void launch_streaming(Context& context, const LinearArgs& args, const Tiling& tiling) {
  const int tokens = args.x.shape[0], token_blocks = ceil_div(tokens, tiling.block_tokens);
  const char* row_scales =
      Format::kQuantized ? data_of<char>(args.weight) + nvfp4::row_scales_offset(args.spec) : nullptr;
  const StreamingParams<Format, Feed> params{.feed = Feed(args, tiling),
                                             .tiling = tiling,
                                             .epilogue = Epilogue<typename Format::Value>(args),
                                             .row_scales = reinterpret_cast<const float2*>(row_scales),
                                             .tokens = tokens,
                                             .token_blocks = token_blocks,
                                             .strips = static_cast<int>(strips_of(args.spec)),
                                             .chunks = static_cast<int>(chunks_of(args.spec))};
  const Grid grid{.blocks = int64_t{token_blocks} * tiling.groups * kCluster,
                  .threads = tiling.row_warps * tiling.k_warps * kWarp + Feed::kThreads,
                  .shared_memory = tiling.shared_memory,
                  .cluster = kCluster};
  launch<streaming_kernel<Format, Feed, kTokenTiles, kCluster>>(context, grid, params);
}

/// Picks the instantiation. `Feed<kQuantized>` fills the ring, and `device` has the features that it comes with.
template <template <bool> class Feed>
void run_streaming(Context& context, const LinearArgs& args, const DeviceInfo& device) {
  const Tiling tiling = choose_tiling(args.spec, args.x.shape[0], device);
  auto with_format = [&]<class Format>() {
    using Filler = Feed<Format::kQuantized>;
    auto few_tokens = [&]<int kCluster>() {
      if (tiling.block_tokens <= kTileTokens)
        return launch_streaming<Format, Filler, 1, kCluster>(context, args, tiling);
      launch_streaming<Format, Filler, kFewTokens / kTileTokens, kCluster>(context, args, tiling);
    };
    if (tiling.block_tokens > kFewTokens) {
      return launch_streaming<Format, Filler, kManyTokens / kTileTokens, 1>(context, args, tiling);
    }
    if constexpr (Filler::kBulk) {
      if (tiling.cluster == 2) return few_tokens.template operator()<2>();
    }
    few_tokens.template operator()<1>();
  };
  with_16bit_type(args.x.dtype, [&]<class T>() {
    if (args.spec.format == WeightFormat::nvfp4) return with_format.template operator()<Nvfp4Format<T>>();
    with_format.template operator()<DenseFormat<T>>();
  });
}

}  // namespace wootz
