// Decode MoE: the experts for a few tokens, in two launches and with no sort. The bound is the time to read the chosen
// weights.
//
// In the first kernel, blocks share out the warp tiles of all chosen experts, and apply the activation. In the second,
// a block has one warp tile of every chosen expert, so it can add up each token's results in order. Where that would
// leave half the SMs empty, a second block takes every other expert and hands its results to the first. Activations are
// quantised as they arrive in shared memory.
//
// The first kernel releases the second only after its own wait. So the second may read the routing, and with it start
// on its weights, while the first still runs.
#pragma once

#include <climits>
#include <utility>

#include "device/barrier.cuh"
#include "device/cluster.cuh"
#include "device/cta.cuh"
#include "epilogue/epilogue.h"
#include "epilogue/lamport.h"
#include "epilogue/rounding.cuh"
#include "gemm/decode_moe/config.h"
#include "gemm/kernels.h"
#include "gemm/routing.h"
#include "gemm/warp_mma.cuh"

namespace wootz {

inline constexpr int kDecodeThreads = kDecodeWarps * kWarp;

struct DecodeParams {
  DecodeConfig config;
  Routing routing;

  Epilogue epilogue;
  const char* weights;
  int64_t expert_pitch, bias_pitch, row_pitch, row_bytes;
  int64_t pair_pitch, side_pitch;  ///< Of row-major weights that are `whole`.
  StackScales scales;
  int k_blocks;
  Divisor warp_tiles;
  int scale_step;               ///< From one K block's to the next's.
  bool weights_aligned, whole;  ///< The latter if they also have whole warp tiles and steps.
  int whole_steps;              ///< The first so many are copied without a test. Of tiles, only the last can be short.

  View<const char> x;  ///< A row for each token, or for the second projection, each slot.
  int64_t x_bytes;
  bool x_aligned;
  TokenScales x_scales;  ///< Those that the caller gave.
  Rounding rounding;
  int plain_steps;                ///< Those of the whole ones in which it is aligned, and at most two lines.
  bool block_scaled, row_scaled;  ///< What its scales belong to.

  uint16_t* results;    ///< [warp tiles][slots][rows of a warp tile]
  LamportBuffer peers;  ///< If there is any, the tokens' sums go there and not to `out`.

  DecodeParams(const MoeArgs& args, Projection projection, const DecodeBuffers& buffers, const DeviceInfo& device)
      : DecodeParams(args, projection, buffers, device, projection == Projection::down,
                     projection == Projection::down ? args.down : args.gate_up,
                     projection == Projection::down ? buffers.hidden : args.x) {}

 private:
  DecodeParams(const MoeArgs& args, Projection projection, const DecodeBuffers& buffers, const DeviceInfo& device,
               bool down, const ExpertWeights& w, const Tensor& rows)
      : config(args, projection, device),
        routing(args),
        epilogue({.out = down ? args.out : buffers.hidden, .spec = w.spec, .bias = w.bias, .residual = args.residual},
                 gate_of(args)),
        weights(data_of<const char>(w.weight)),
        expert_pitch(bytes_of(w.weight).strides[0]),
        bias_pitch(wootz::row_pitch(w.bias)),
        row_pitch(bytes_of(w.weight).strides[1]),
        row_bytes(w.weight.shape[2] * size_of(w.weight.dtype)),
        pair_pitch(row_of(w.spec, 1, 0) * row_pitch),
        side_pitch(row_of(w.spec, 0, 1) * row_pitch),
        scales(w.weight_scales, w.spec),
        k_blocks(static_cast<int>(k_blocks_of(w.spec))),
        warp_tiles(std::max<int64_t>(warp_tiles_of(w.spec), 1)),
        scale_step(info_of(w.spec).block_scales),
        weights_aligned(rows_aligned(16, w.weight)),
        whole(weights_aligned && w.spec.n % kWarpTileRows == 0 && w.spec.k % step_columns(w.spec) == 0),
        whole_steps(whole || info_of(w.spec).tiled ? static_cast<int>(w.spec.k / step_columns(w.spec)) : 0),
        x(bytes_of(rows)),
        x_bytes(wootz::row_bytes(rows)),
        x_aligned(rows_aligned(16, rows)),
        x_scales(down ? Tensor{} : args.x_scales),
        rounding(down ? Rounding::of_hidden(args) : Rounding::of_x(args)),
        plain_steps(whole_steps * (!info_of(w.spec).has_group_scales() && x_aligned && size_of(rows.dtype) == 2 &&
                                   std::abs(x.strides[0]) <= INT_MAX)),
        block_scaled(rounding.by_group || x_scales.block_stride),
        row_scaled(w.spec.activations != Precision::unquantized && !block_scaled),
        results(data_of<uint16_t>(buffers.results)),
        peers(args.reduce) {}
};

/// Each block finds for itself which slots share an expert. All number the groups alike.
template <class Cta>
class Groups {
 public:
  WOOTZ_DEVICE Groups(Cta cta, const DecodeConfig& config, const Routing& routing)
      : cta_(cta), l_(config), routing_(routing) {}

  /// By all threads, before `form`. It reads no global memory.
  WOOTZ_DEVICE void clear() const {
    for (int expert = threadIdx.x; expert < routing_.experts; expert += cta_.threads()) latest_group(expert) = -1;
  }

  /// By all threads. Gives their number.
  WOOTZ_DEVICE int form() const {
    for (int slot = threadIdx.x; slot < routing_.slots; slot += cta_.threads())
      slot_expert(slot) = routing_.expert_of(slot);
    cta_.sync();
    if (threadIdx.x < kWarp) {
      int count = 0;
#pragma unroll 1
      for (int first = 0; first < routing_.slots; first += kWarp) count += seat(first + lane_index(), count);
      if (threadIdx.x == 0) at<int>(l_.group_count, 0) = count;
    }
    cta_.sync();
    return at<int>(l_.group_count, 0);
  }

  WOOTZ_DEVICE int16_t& slot_expert(int slot) const { return at<int16_t>(l_.slot_experts, slot); }
  WOOTZ_DEVICE int16_t& expert(int group) const { return at<int16_t>(l_.group_experts, group); }
  WOOTZ_DEVICE uint8_t& size(int group) const { return at<uint8_t>(l_.group_sizes, group); }
  WOOTZ_DEVICE int16_t& member(int group, int i) const {
    return at<int16_t>(l_.members, (group << l_.group_shift) + i);
  }

 private:
  template <class T>
  WOOTZ_DEVICE T& at(int offset, int index) const {
    return shared<T>(cta_.shared_memory() + offset + index * sizeof(T));
  }

  WOOTZ_DEVICE int16_t& latest_group(int expert) const { return at<int16_t>(l_.latest_groups, expert); }

  /// A warp's slots join their experts' latest groups while those have room. Gives the number of new groups.
  WOOTZ_DEVICE int seat(int slot, int groups) const {
    const int own = slot < routing_.slots ? slot_expert(slot) : -1, last_seat = (1 << l_.group_shift) - 1;
    const int latest = own >= 0 ? latest_group(own) : -1, taken = latest >= 0 ? size(latest) : 0;
    const uint32_t peers = __match_any_sync(~0U, own), before = (1U << lane_index()) - 1;
    const int seat = (taken + __popc(peers & before)) & last_seat;

    const uint32_t openers = __ballot_sync(~0U, own >= 0 && seat == 0);
    const uint32_t own_openers = openers & peers & (2 * before + 1);
    const int group = own_openers ? groups + __popc(openers << __clz(own_openers)) - 1 : latest;
    const bool last_peer = (peers & ~before) == before + 1;
    __syncwarp();
    if (own >= 0) {
      member(group, seat) = slot;
      if (seat == 0) expert(group) = own;
      if (seat == last_seat || last_peer) size(group) = seat + 1;
      if (last_peer) latest_group(own) = group;
    }
    __syncwarp();
    return __popc(openers);
  }

  const Cta cta_;
  const DecodeConfig& l_;
  const Routing& routing_;
};

// Each warp fills its own pipeline, with `cp.async`.
//
// An item is a warp tile of one group's expert. A warp group takes every so many items, and splits their steps. Copies
// run ahead across the ends of items, so memory does not idle during an epilogue.

/// A warp's items and its shared memory. A stage has the weights, x as [lines][members] swizzled rows, and any scales.
template <class Cta, class Loader, Projection kProjection>
struct WarpWork {
  static constexpr bool kTiled = Loader::kTiled, kGroups = Loader::kGroupScales;
  static constexpr bool kQuantized = Loader::kRowScales;
  static constexpr bool kFp8X = sizeof(typename Loader::Operand) == 1, kDown = kProjection == Projection::down;
  static constexpr int kStages = steps_in_pipeline(Loader::kSmallTiles),
                       kKBlocks = k_blocks_per_step(Loader::kSmallTiles);
  static constexpr int kTileBytes = Loader::kTileBytes, kWeightBytes = kKBlocks * kTileBytes;
  static constexpr int kXOffset = x_offset_of(kWeightBytes);
  /// Of a step of a 16-bit row of x. A lane has the same vector of every kRowsAtOnce-th member.
  static constexpr int kVectors = kKBlocks * Loader::kBlockK / 8, kRowsAtOnce = kWarp / kVectors;

  const Cta cta;
  const DecodeParams& p;
  const DecodeConfig& l = p.config;
  const Groups<Cta> groups{cta, p.config, p.routing};
  const int warp = warp_index(), lane = lane_index();
  const int group_warps = 1 << l.split_shift, k_warp = warp & (group_warps - 1);
  const int paired = kDown && kHasClusters ? l.paired : 0;
  /// Among the blocks that share the items.
  const int rank = kDown ? cta.index() & paired : cta.index(), ranks = kDown ? 1 + paired : cta.count();
  const int first_item = (warp >> l.split_shift) * ranks + rank;
  const SharedAddress pipeline = cta.shared_memory() + warp * kStages * l.stage_bytes;
  int items = 0;

  WOOTZ_DEVICE void count_items(int group_count) { items = kDown ? group_count : group_count * p.warp_tiles.value(); }
  WOOTZ_DEVICE int item_stride() const { return ranks * (kDecodeWarps >> l.split_shift); }
  WOOTZ_DEVICE int group_of(int item) const { return kDown ? item : item / p.warp_tiles; }
  WOOTZ_DEVICE int warp_tile_of(int item) const { return kDown ? cta.index() >> paired : item % p.warp_tiles; }
  WOOTZ_DEVICE int x_row(int group, int member) const {
    const int slot = groups.member(group, member);
    return kDown ? slot : p.routing.token_of(slot);
  }

  WOOTZ_DEVICE int x_vector(int member, int vector) const {
    return kXOffset + swizzled((vector / 8 << l.group_shift) + member, vector % 8);
  }
  /// Of a row of x, unless it has one for each K block.
  WOOTZ_DEVICE float& row_scale(int row) const { return shared<float>(cta.shared_memory() + l.row_scales + 4 * row); }
  WOOTZ_DEVICE int weight_scale(int row) const { return l.scales_offset + 4 * row; }
  WOOTZ_DEVICE int block_scale(int member) const { return weight_scale(kWarpTileRows + member); }
  WOOTZ_DEVICE int group_scales() const { return weight_scale(kWarpTileRows); }
};

template <class Work>
class WarpProducer {
  static constexpr bool kTiled = Work::kTiled;
  static constexpr int kWeightBytes = Work::kWeightBytes, kVectors = Work::kVectors, kRowsAtOnce = Work::kRowsAtOnce;

 public:
  WOOTZ_DEVICE explicit WarpProducer(const Work& work) : s(work), p(work.p) { enter(s.first_item); }

  WOOTZ_DEVICE bool has_more() const { return item_ < s.items; }

  WOOTZ_DEVICE void copy_weights(SharedAddress stage) const {
    if (Work::kQuantized) copy_float(stage + s.weight_scale(s.lane), scale_ + (kTiled ? 0 : step_ * p.scale_step));
    if (Work::kGroups)
      copy_group_scales(stage + s.group_scales(), group_scales_, step_, swizzled_scales::words_of(p.epilogue.spec));
    if (step_ >= p.whole_steps) return copy_ragged_weights(stage);
    for_each_vector(
        stage, [](SharedAddress to, const char* from) { copy_or_zero<kVectorBytes>(to, from, true, Eviction::first); });
  }

  WOOTZ_DEVICE void prefetch_weights() const {
    if (step_ < p.whole_steps) for_each_vector(0, [](SharedAddress, const char* from) { prefetch_line(from); });
  }

  WOOTZ_DEVICE void copy_x(SharedAddress stage) const {
    if (Work::kGroups || step_ >= p.plain_steps) return copy_any_x(stage);
    const char* from = p.x.data + (step_ * int64_t{kVectors} + s.lane % kVectors) * kVectorBytes;
#pragma unroll
    for (int i = 0; i < kTileTokens / kRowsAtOnce; ++i) {
      if (i > 0 && i * kRowsAtOnce >= size_) break;
      const int member = i * kRowsAtOnce + s.lane / kVectors, row = static_cast<uint16_t>(x_rows_ >> 16 * i);
      copy_async_if(member < size_, stage + s.x_vector(member, s.lane % kVectors),
                    from + int64_t{row} * static_cast<int>(p.x.strides[0]), kVectorBytes);
    }
  }

  WOOTZ_DEVICE void advance() {
    step_ += s.group_warps;
    if (step_ >= s.l.steps) enter(item_ + s.item_stride());
  }

  /// All of these, with few branches on the usual way.
  WOOTZ_DEVICE void refill(SharedAddress stage) {
    if (!has_more()) return;
    if (!Work::kGroups && step_ < p.plain_steps) {
      __builtin_assume(step_ < p.whole_steps);
      copy_weights(stage), copy_x(stage);
    } else {
      copy_weights(stage), copy_any_x(stage);
    }
    advance();
  }

 private:
  WOOTZ_DEVICE void enter(int item) {
    item_ = item, step_ = s.k_warp;
    if (!has_more()) return;
    const int group = s.group_of(item), warp_tile = s.warp_tile_of(item), expert = s.groups.expert(group);
    size_ = s.groups.size(group);
    weights_ = p.weights + expert * p.expert_pitch;
    if constexpr (kTiled) {
      weights_ += int64_t{warp_tile} * p.k_blocks * Work::kTileBytes + s.lane * kVectorBytes;
    } else {
      weights_ += (p.whole ? (warp_tile * kWarpTilePairs + s.lane / 8) * p.pair_pitch : 0) + s.lane % 8 * kVectorBytes;
    }
    if (Work::kQuantized) scale_ = p.scales.of<kTiled>(expert, warp_tile * kWarpTilePairs + s.lane / 2, s.lane % 2);
    if (Work::kGroups) group_scales_ = p.scales.of_groups(expert, warp_tile * kWarpTilePairs + s.lane / 2, s.lane % 2);
    x_rows_ = 0;
#pragma unroll
    for (int i = 0; !Work::kGroups && i < kTileTokens / kRowsAtOnce; ++i) {
      if (i > 0 && i * kRowsAtOnce >= size_) break;
      x_rows_ |= uint64_t(s.x_row(group, min(i * kRowsAtOnce + s.lane / kVectors, size_ - 1))) << 16 * i;
    }
  }

  /// Calls `visit(target, source)` for this lane's vectors of a whole step of weights. A target is no sum, for
  /// `copy_or_zero`'s sake.
  template <class Visit>
  WOOTZ_DEVICE void for_each_vector(SharedAddress stage, Visit visit) const {
    const char* from = weights_ + int64_t{step_} * (kTiled ? kWeightBytes : kRowBytes);
    const int row = s.lane / 8;
    if constexpr (kTiled) {
      const SharedAddress own = (stage + row * kRowBytes) ^ s.lane % 8 * kVectorBytes;
#pragma unroll
      for (int i = 0; i < kWeightBytes; i += kWarp * kVectorBytes) {
        if (i + kWarp * kVectorBytes <= kWeightBytes || i + s.lane * kVectorBytes < kWeightBytes)
          visit(own + i, from + i);
      }
    } else {
      const SharedAddress own = (stage + row * kRowBytes) ^ (s.lane % 8 ^ row) * kVectorBytes;
#pragma unroll
      for (int pair = 0; pair < kWarpTilePairs; pair += 4, from += 4 * p.pair_pitch) {
        const SharedAddress to = (own ^ pair % 8 * kVectorBytes) + pair * kRowBytes;
        visit(to, from), visit(to + kWarpTilePairs * kRowBytes, from + p.side_pitch);
      }
    }
  }

  /// With zeros past K. Rows past n are left as they are: they only reach results that are dropped.
  WOOTZ_DEVICE void copy_ragged_weights(SharedAddress stage) const {
    if constexpr (kTiled) {
      const int bytes = min(Work::kKBlocks, p.k_blocks - Work::kKBlocks * step_) * Work::kTileBytes;
      for_each_vector(stage, [&](SharedAddress to, const char* from) {
        copy_async(to, to < stage + bytes ? from : p.weights, to < stage + bytes ? kVectorBytes : 0);
      });
    } else {
      const int64_t byte = int64_t{step_} * kRowBytes, left = p.row_bytes - byte - s.lane % 8 * kVectorBytes;
      const int bytes = static_cast<int>(clamp<int64_t>(left, 0, kVectorBytes));
#pragma unroll 1
      for (int row = s.lane / 8; row < kWarpTileRows; row += 4) {
        const int64_t source = row_of(p.epilogue.spec, s.warp_tile_of(item_) * kWarpTilePairs + row % kWarpTilePairs,
                                      row / kWarpTilePairs);
        if (source >= p.epilogue.spec.n) continue;
        copy_vector(stage + swizzled(row, s.lane % 8), bytes ? weights_ + source * p.row_pitch + byte : p.weights,
                    bytes, p.weights_aligned);
      }
    }
  }

  WOOTZ_DEVICE void copy_any_x(SharedAddress stage) const {
    const int vector = s.lane % kVectors, vectors = Work::kFp8X && !p.rounding.rounds() ? kVectors / 2 : kVectors;
    const int64_t byte = (int64_t{step_} * vectors + vector) * kVectorBytes;
    const int bytes = static_cast<int>(clamp<int64_t>(p.x_bytes - byte, 0, kVectorBytes));
#pragma unroll 1
    for (int member = s.lane / kVectors; member < size_ && vector < vectors; member += kRowsAtOnce) {
      const int row = s.x_row(s.group_of(item_), member);
      copy_vector(stage + s.x_vector(member, vector), p.x.row(row) + (bytes ? byte : 0), bytes, p.x_aligned);
      if (Work::kFp8X && !Work::kDown && p.x_scales.block_stride && vector == 0) {
        copy_float(stage + s.block_scale(member), p.x_scales.at(row, step_));
      }
    }
  }

  const Work& s;
  const DecodeParams& p;
  int item_, step_, size_;
  // This lane's sources in the item's first step.
  uint64_t x_rows_;  ///< Of 16 bits each.
  const char* weights_;
  const float *scale_, *group_scales_;
};

/// A warp's main loop and split-K reduction, for its items of a projection.
template <class Cta, class Loader, Projection kProjection>
class WarpConsumer {
  using Work = WarpWork<Cta, Loader, kProjection>;
  using Accumulators = float[2][1][4];
  static constexpr int kStages = Work::kStages;

 public:
  WOOTZ_DEVICE explicit WarpConsumer(const WarpWork<Cta, Loader, kProjection>& work)
      : s(work), p(work.p), l(work.l), producer(work) {}

  /// Requests a lap of weights, calls `before_x`, and then requests their x.
  template <class Wait>
  WOOTZ_DEVICE void start(Wait before_x) {
    WarpProducer<Work> ahead = producer;
#pragma unroll 1
    for (int slot = 0; slot < kStages && ahead.has_more(); ++slot, ahead.advance()) ahead.copy_weights(stage(slot));
    if (Work::kDown && ahead.has_more()) ahead.prefetch_weights();
    before_x();
#pragma unroll 1
    for (int slot = 0; slot < kStages; ++slot) {
      if (producer.has_more()) producer.copy_x(stage(slot)), producer.advance();
      commit_copies();
    }
  }

  /// Calls `finish(slot, pair, first, second)` with the scaled and biased sums of each pair of rows, in one thread of
  /// its group.
  template <class Finish>
  WOOTZ_DEVICE void run(Finish finish) {
    int x_at[Work::kKBlocks];
    for (int k_block = 0; k_block < Work::kKBlocks; ++k_block) {
      // Rows past the group's last member only reach results that are dropped.
      const int rows = 1 << l.group_shift;
      pin(x_at[k_block] = Work::kXOffset + x_offset<Loader>(k_block, rows, addressed_token<Loader>() & (rows - 1)));
    }
    SharedAddress at = s.pipeline;
#pragma unroll 1
    for (int item = s.first_item; item < s.items; item += s.item_stride()) {
      const int group = s.group_of(item), size = s.groups.size(group);
      Accumulators acc = {};
      float2 row_scales[2];
      const int pair = s.warp_tile_of(item) * kWarpTilePairs + s.lane % kWarpTilePairs;
      const auto bias = p.epilogue.load_bias(pair, s.groups.expert(group) * p.bias_pitch);
#pragma unroll 1
      for (int step = s.k_warp; step < l.steps; step += s.group_warps) {
        await_copies<kStages - 1>();
        __syncwarp();
        if ((Work::kFp8X || Work::kGroups) && p.rounding.rounds()) round_x(at, group, size), __syncwarp();
        multiply(acc, row_scales, at, x_at);
        __syncwarp();
        producer.refill(at);
        commit_copies();
        at = at == stage(kStages - 1) ? s.pipeline : at + l.stage_bytes;
      }
      reduce(acc, row_scales, group, size, [&](int slot, float first, float second) {
        finish(slot, pair, first + p.epilogue.upcast(bias.side[0]), second + p.epilogue.upcast(bias.side[1]));
      });
    }
  }

 private:
  WOOTZ_DEVICE SharedAddress stage(int slot) const { return s.pipeline + slot * l.stage_bytes; }
  WOOTZ_DEVICE bool has_x_block_scales() const { return Work::kFp8X && p.block_scaled; }

  /// In place.
  WOOTZ_DEVICE void round_x(SharedAddress at, int group, int size) const {
    const int vector = s.lane % Work::kVectors;
    int member = s.lane / Work::kVectors;
#pragma unroll 1
    do {
      // Lanes without a member repeat the last, and store nothing.
      const int own = min(member, size - 1);
      RowVector values(shared<uint4>(at + s.x_vector(own, vector)), p.epilogue.out_dtype);
      float scale = p.rounding.by_group ? 1 : s.row_scale(s.x_row(group, own));
      if constexpr (Work::kFp8X) {
        const uint2 codes = values.to_fp8(p.rounding, scale);
        __syncwarp();
        if (member < size) shared<uint2>(at + s.x_vector(own, vector / 2) + vector % 2 * sizeof(codes)) = codes;
        if (member < size && vector == 0) shared<float>(at + s.block_scale(own)) = scale;
      } else {
        const uint4 rounded = values.to_nvfp4(scale).bits(p.epilogue.out_dtype);
        __syncwarp();
        if (member < size) shared<uint4>(at + s.x_vector(own, vector)) = rounded;
      }
      member += Work::kRowsAtOnce;
    } while (member - s.lane / Work::kVectors < size);
  }

  WOOTZ_DEVICE void multiply(Accumulators& acc, float2 (&row_scales)[2], SharedAddress at,
                             const int (&x_at)[Work::kKBlocks]) const {
    for (int tile = 0; Work::kQuantized && tile < 2; ++tile) {
      row_scales[tile] = shared<float2>(at + s.weight_scale(2 * (8 * tile + s.lane / 4)));
    }
    const float2 x = has_x_block_scales() ? shared<float2>(at + s.block_scale(s.lane % 4 * 2)) : float2{1, 1};
    static_assert(!Loader::kFp8 || Work::kKBlocks == 1);
    Accumulators unscaled = {};
#pragma unroll
    for (int k_block = 0; k_block < Work::kKBlocks; ++k_block) {
      const auto weights = Loader(at + k_block * Work::kTileBytes, at + s.group_scales());
      auto address = [&](int, int bits) { return at + (x_at[k_block] ^ bits); };
      mma_k_block<1>(Loader::kFp8 ? unscaled : acc, weights, address);
    }
    for (int tile = 0; Loader::kFp8 && tile < 2; ++tile) {
      const float2 w = row_scales[tile];
      for (int j = 0; j < 4; ++j) acc[tile][0][j] += unscaled[tile][0][j] * ((j / 2 ? w.y : w.x) * (j % 2 ? x.y : x.x));
    }
  }

  /// Partial sums are float2[warps][members][pairs].
  template <class Finish>
  WOOTZ_DEVICE void reduce(const Accumulators& acc, const float2 (&row_scales)[2], int group, int size,
                           Finish finish) const {
    auto partial_sum = [&](int warp, int member, int pair) -> float2& {
      return shared<float2>(s.cta.shared_memory() + l.partial_sums +
                            (((warp << l.group_shift) + member) * kWarpTilePairs + pair) * sizeof(float2));
    };
    auto sync_warp_group = [&] {
      s.group_warps > 1 ? sync_named(1 + (s.warp >> l.split_shift), kWarp * s.group_warps) : __syncwarp();
    };
    sync_warp_group();
    for (int i = 0; i < 2; ++i) {
      for (int tile = 0; tile < 2; ++tile) {
        const float2 w = Work::kQuantized && !Loader::kFp8 ? row_scales[tile] : float2{1, 1};
        const float2 sum = {acc[tile][0][i] * w.x, acc[tile][0][i + 2] * w.y};
        if (const int member = s.lane % 4 * 2 + i; member < size)
          partial_sum(s.warp, member, 8 * tile + s.lane / 4) = sum;
      }
    }
    sync_warp_group();
#pragma unroll 1
    for (int member = 2 * s.k_warp + s.lane / kWarpTilePairs; member < size; member += 2 * s.group_warps) {
      const int pair = s.lane % kWarpTilePairs, first_warp = s.warp - s.k_warp;
      float2 sum = partial_sum(first_warp, member, pair);
      if (s.group_warps > 1) {
#pragma unroll
        for (int i = 1; i < kDecodeWarps; ++i) {
          const float2 partial = i < s.group_warps ? partial_sum(first_warp + i, member, pair) : float2{};
          sum = {sum.x + partial.x, sum.y + partial.y};
        }
      }
      const float factor =
          Loader::kFactor * (Work::kQuantized && p.row_scaled ? s.row_scale(s.x_row(group, member)) : 1);
      finish(s.groups.member(group, member), sum.x * factor, sum.y * factor);
    }
  }

  const Work& s;
  const DecodeParams& p;
  const DecodeConfig& l;
  WarpProducer<Work> producer;
};

/// By all threads. `expert_of(row)` is negative for a row that is not used.
template <class Work, class Expert>
WOOTZ_DEVICE void find_row_scales(const Work& work, int rows, Expert expert_of) {
  const auto cta = work.cta;
  const DecodeParams& p = work.p;
  if (!p.row_scaled) return;
  for (int row = threadIdx.x; row < rows; row += kDecodeThreads) {
    const int expert = max(expert_of(row), 0);
    work.row_scale(row) = p.x_scales ? *p.x_scales.at(row, 0) : (p.rounding.fixed ? p.rounding.fixed_scale(expert) : 0);
  }
  cta.sync();
  if (!p.rounding.measures()) return;

  constexpr int kBatch = 4, kSpan = kBatch * kWarp * kVectorBytes;
  const int spans = static_cast<int>(ceil_div(p.x_bytes, kSpan));
#pragma unroll 1
  for (int i = warp_index(); i < rows * spans; i += kDecodeWarps) {
    const int row = i / spans;
    if (expert_of(row) < 0) continue;
    uint4 vectors[kBatch];
    for (int j = 0; j < kBatch; ++j) {
      vectors[j] = load_vector(p.x.row(row), int64_t{i % spans} * kSpan + (j * kWarp + lane_index()) * kVectorBytes,
                               p.x_bytes, p.x_aligned);
    }
    float largest = 0;
    for (const uint4& vector : vectors) largest = fmaxf(largest, RowVector(vector, p.epilogue.out_dtype).largest());
    const uint32_t bits = __reduce_max_sync(~0U, bit_cast<uint32_t>(largest));
    if (lane_index() == 0) atomicMax(reinterpret_cast<uint32_t*>(&work.row_scale(row)), bits);
  }
  cta.sync();
  for (int row = threadIdx.x; row < rows; row += kDecodeThreads) {
    work.row_scale(row) = p.rounding.measured_scale(work.row_scale(row));
  }
  cta.sync();
}

template <class Loader, class Cta>
WOOTZ_DEVICE void decode_gate_up(Cta cta, const DecodeParams& p) {
  WarpWork<Cta, Loader, Projection::gate_up> work{cta, p};
  const Epilogue& e = p.epilogue;
  work.groups.clear();
  warm_parameters(p);
  cta.wait();

  work.count_items(work.groups.form());
  WarpConsumer consumer(work);
  consumer.start([&] { find_row_scales(work, p.routing.tokens, [](int) { return 0; }); });
  // The second kernel's weights are to queue behind these.
  await_copies<1>(), cta.release();
  consumer.run([&](int slot, int pair, float gate, float value) {
    if (pair < e.spec.n / 2) e.out_row<uint16_t>(slot)[pair] = e.round(e.gate(gate, value));
  });
}

template <class Loader, class Cta>
WOOTZ_DEVICE void decode_down(Cta cta, const DecodeParams& p) {
  const Routing& routing = p.routing;
  WarpWork<Cta, Loader, Projection::down> work{cta, p};
  const Epilogue& e = p.epilogue;
  const Groups<Cta>& groups = work.groups;
  auto weight = [&](int slot) -> float& {
    return shared<float>(cta.shared_memory() + p.config.slot_weights + 4 * slot);
  };
  // Of the block's warp tile, in shared memory if there is room: a pair's lie in its first block.
  const int warp_tile = work.warp_tile_of(0);
  const bool near = p.config.results >= 0;
  uint16_t* results = near ? &shared<uint16_t>(cta.shared_memory() + p.config.results)
                           : p.results + int64_t{warp_tile} * routing.slots * kWarpTileRows;
  if (work.paired) cluster::arrive();  // This block has started.
  if (near && work.rank) results = cluster::remote(results, 0);
  groups.clear();
  for (int slot = threadIdx.x; slot < routing.slots; slot += kDecodeThreads) {
    weight(slot) = routing.weight_of(routing.token_of(slot), slot % routing.by_token);
  }

  // A warp will add up a token's warp tile.
  const int lane = lane_index(), column = warp_tile * kWarpTileRows + lane;
  auto load_residual = [&](int token) -> uint16_t {
    return e.residual && token < routing.tokens && column < e.spec.n
               ? reinterpret_cast<const uint16_t*>(e.residual.row(token))[column]
               : 0;
  };
  uint16_t residual;
  work.count_items(groups.form());
  if (work.paired) cluster::wait();
  WarpConsumer consumer(work);
  consumer.start([&] {
    warm_parameters(p);
    cta.wait();
    cta.release();
    residual = load_residual(work.warp);
    find_row_scales(work, routing.slots, [&](int slot) -> int { return groups.slot_expert(slot); });
  });
  consumer.run([&](int slot, int pair, float first, float second) {
    reinterpret_cast<uint32_t*>(results)[slot * kWarpTilePairs + pair % kWarpTilePairs] =
        e.round(first) | e.round(second) << 16;
  });
  const Round round = p.peers ? p.peers.round() : Round{};
  work.paired ? cluster::sync() : cta.sync();
  if (work.rank) return;

#pragma unroll 1
  for (int token = work.warp; token < routing.tokens; token += kDecodeWarps) {
    const uint16_t own = std::exchange(residual, load_residual(token + kDecodeWarps));
    float sum = 0;
#pragma unroll 9
    for (int slot = token * routing.token_slots; slot < (token + 1) * routing.token_slots; ++slot) {
      const bool real = groups.slot_expert(slot) >= 0;
      sum = fmaf(real ? weight(slot) : 0, e.value_of(real ? results[slot * kWarpTileRows + lane] : 0), sum);
    }
    const uint32_t total = e.round(sum + e.value_of(own));
    if (p.peers) {
      const uint32_t word = total | __shfl_down_sync(~0U, total, 1) << 16;
      if (lane % 2 == 0) p.peers.send(round, token, 2 * column, word);
    } else if (column < e.spec.n) {
      e.out_row<uint16_t>(token)[column] = total;
    }
  }
}

}  // namespace wootz
