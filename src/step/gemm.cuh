// A GEMM as a phase. A stage has a run of one warp tile's K blocks, which the consumers share.
#pragma once

#include "gemm/warp_mma.cuh"
#include "step/roles.cuh"

namespace wootz::persistent {

/// What goes into one result.
struct Share {
  int warp_tile, part;
  Range slots, k_blocks;

  WOOTZ_DEVICE Share(const GemmPhase& g, int result) : warp_tile(result % g.warp_tiles), part(result / g.warp_tiles) {
    const Range own{part * g.part_size, min((part + 1) * g.part_size, g.slots ? g.slots : g.k_blocks)};
    slots = g.slots ? own : Range{0, 1}, k_blocks = g.slots ? Range{0, g.k_blocks} : own;
  }
};

/// A slot's expert. A linear layer counts as the first, and so does padding, whose weight is 0.
struct SlotChoice {
  int expert = 0;
  float weight = 1;

  WOOTZ_DEVICE SlotChoice(const Role& role, const GemmPhase& g, int slot) {
    if (g.slots) expert = max(role.choices().ids[slot], 0);
    if (g.adds_slots) weight = role.choices().weights[slot];
  }
};

/// The block has every so many after it, too.
WOOTZ_DEVICE int first_result(const Role& role, const GemmPhase& g) {
  return role.block - g.first_block + (role.block < g.first_block ? role.blocks : 0);
}

WOOTZ_DEVICE void run(Producer& p, const GemmPhase& g) {
  constexpr int kScaleBytes = sizeof(StageHeader::row_scales);
  const int64_t warp_tile_bytes = int64_t{g.k_blocks} * g.tile_bytes;
  if (p.block == 0) p.prefetch(g.x.norm_weight, g.x.mail.bytes);
#pragma unroll 1
  for (int result = first_result(p, g); result < g.results; result += p.blocks) {
    const Share share(g, result);
    const Ends last = result + p.blocks < g.results ? Ends::result : Ends::phase;
#pragma unroll 1
    for (int slot = share.slots.begin; slot < share.slots.end; ++slot) {
      const SlotChoice choice(p, g, slot);
      const char* matrix = g.weights + choice.expert * g.expert_pitch;
      const char* tiles = matrix + share.warp_tile * warp_tile_bytes;
      const char* scales = matrix + g.warp_tiles.value() * warp_tile_bytes + share.warp_tile * kScaleBytes;
#pragma unroll 1
      for (int k_block = share.k_blocks.begin; k_block < share.k_blocks.end; k_block += g.stage_tiles) {
        const int left = share.k_blocks.end - k_block, count = min(left, g.stage_tiles);
        const Ends ends = count < left ? Ends::nothing : (slot + 1 < share.slots.end ? Ends::slot : last);
        const StageHeader::Order order{count, g.adds_slots * slot * g.k_blocks + k_block, choice.weight, ends};
        const bool scaled = g.has_row_scales && count == left;
        p.fill_by_tma(count * g.tile_bytes + scaled * kScaleBytes, [&](SharedAddress stage, Barrier full) {
          copy_bulk(stage + sizeof(StageHeader), tiles + int64_t{k_block} * g.tile_bytes, count * g.tile_bytes, full,
                    Eviction::first);
          if (scaled) copy_bulk(stage + sizeof(order), scales, kScaleBytes, full, Eviction::first);
          shared<StageHeader>(stage).order = order;
        });
      }
    }
  }
}

/// The main loop, for all the block's results. Every column of the `mma` has the token, so lane 4g + t can take the
/// sums of pair 8 * (t % 2) + g.
template <class Loader, class T>
WOOTZ_DEVICE void multiply(Consumer<T>& c) {
  constexpr int kTurn = tiles_per_turn(Loader::kInfo);
  const int half = c.lane % 2, pair = 8 * half + c.lane / 4;
  float acc[kTurn][2][1][4] = {};
  float2 sum = {};
  // Two warps share a scheduler. If one lags, each dequantises while the other goes from stage to stage.
  constexpr uint32_t kLagCycles = 320;
  if (c.warp >= kConsumers / 2) {
    const uint32_t start = clock();
    while (uint32_t(clock()) - start < kLagCycles) {
    }
  }
#pragma unroll 1
  while (true) {
    const SharedAddress stage = c.await_stage();
    const StageHeader::Order order = shared<StageHeader>(stage).order;
    const float2 scales =
        Loader::kRowScales ? shared<float2>(stage + sizeof(order) + pair * sizeof(float2)) : float2{1, 1};
    auto load = [&](int turn) {
      return Loader(stage + sizeof(StageHeader) + (turn * kConsumers + c.warp) * Loader::kTileBytes, 0);
    };
    const SharedAddress x = c.x() + x_offset<Loader>(order.first_line + c.warp, 1, 0);
    auto take = [&](int turn, const Loader& weights) {
      mma_k_block<1>(acc[turn], weights, [&](int, int bits) { return (x ^ bits) + turn * kConsumers * kRowBytes; });
    };
    if constexpr (kTurn == 2) {
      const Loader first = load(0), second = load(1);  // They need not wait for the order.
      if (order.tiles > kConsumers + c.warp) {
        take(0, first), take(1, second);
      } else if (order.tiles > c.warp) {
        take(0, first);
      }
    } else if (order.tiles > c.warp) {
      take(0, load(0));
    }
    c.release_stage();
    if (order.ends == Ends::nothing) continue;

    float2 own = {};
    for (auto& [first, second] : acc) {
      own = {own.x + (half ? second[0][0] : first[0][0]), own.y + (half ? second[0][2] : first[0][2])};
      for (int i = 0; i < 4; ++i) first[0][i] = second[0][i] = 0;
    }
    const float factor = order.weight * Loader::kFactor;
    sum = {fmaf(own.x, scales.x * factor, sum.x), fmaf(own.y, scales.y * factor, sum.y)};
    if (order.ends == Ends::slot) continue;

    c.hand_over([&](SharedAddress to) {
      if (c.lane % 4 < 2) shared<float2>(to + pair * sizeof(float2)) = sum;
    });
    if (order.ends == Ends::phase) return;
    sum = {};
  }
}

template <class T>
WOOTZ_DEVICE void run(Consumer<T>& c, const GemmPhase& g) {
  if (first_result(c, g) >= g.results) return;
  const int format = g.format;
  c.receive_x(g.x);
  Formats::at(format, [&]<class Format>() {
    if constexpr (Format::kInfo.tiled && (Format::kInfo.dtype == DType::none || !kIsFloat16<T>))
      multiply<typename Format::template Loader<T>>(c);
  });
}

/// A pair's biases, and for the first part its residual, unless that is passed on as it is.
template <class T>
WOOTZ_DEVICE float2 load_addends(const Finisher<T>& f, const GemmPhase& g, const Share& share) {
  const int pair = share.warp_tile * kWarpTilePairs + f.pair;
  float2 addends = {};
  if (g.bias && (g.slots || share.part == 0)) {
    const bool gated = g.gate.activation != Activation::none;
#pragma unroll 1
    for (int slot = share.slots.begin; slot < share.slots.end; ++slot) {
      const auto [expert, weight] = SlotChoice(f, g, slot);
      const uint16_t* first = g.bias + int64_t{expert} * g.bias_stride + (gated ? pair : 2 * pair);
      const uint16_t bits[2] = {first[0], first[gated ? g.warp_tiles.value() * kWarpTilePairs : 1]};
      addends = {fmaf(weight, float(bit_cast<T>(bits[0])), addends.x),
                 fmaf(weight, float(bit_cast<T>(bits[1])), addends.y)};
    }
  }
  if (const Mail mail = g.residual; mail.data && share.part == 0) {
    Letter<1> terms[Mail::kMostTerms];
    for (int i = 0; i < Mail::kMostTerms; ++i) terms[i] = {i < mail.terms, mail.data + i * mail.bytes + 4 * pair};
    receive(terms);
    const uint32_t word = add_terms<T>(terms[0].as<uint32_t>(), terms[1].as<uint32_t>(), terms[2].as<uint32_t>());
    const auto residual = bit_cast<std::array<T, 2>>(word);
    if (g.out_residual) {
      send(f.lane < kWarpTilePairs, g.out_residual + 4 * pair, word);
    } else {
      addends.x += float(residual[0]), addends.y += float(residual[1]);
    }
  }
  return addends;
}

template <class T>
WOOTZ_DEVICE void run(Finisher<T>& f, const GemmPhase& g) {
  const Gate gate = g.gate;
  char* const out = g.out;
#pragma unroll 1
  for (int result = first_result(f, g); result < g.results; result += f.blocks) {
    const float2 addends = load_addends(f, g, Share(g, result)), sums = f.take_sums();
    const float2 values = {sums.x + addends.x, sums.y + addends.y};
    if (gate.activation == Activation::none) {
      f.send_pairs(out, result, values);
    } else {
      const float value = gate(values.x, values.y);
      send(f.lane < kWarpTilePairs && f.lane % 2 == 0, out + (result * kWarpTilePairs + f.pair) * 2,
           make_pair<T>(value, __shfl_down_sync(~0U, value, 1)));
    }
  }
}

}  // namespace wootz::persistent
