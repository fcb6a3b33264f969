// A GEMM as a phase. A stage has a run of one warp tile's K blocks, which the consumers share.
#pragma once

#include "device/wgmma.cuh"
#include "gemm/warp_mma.cuh"
#include "step/input.cuh"

namespace wootz::persistent {

/// What goes into one result.
struct Share {
  int warp_tile, part;
  Range slots, k_blocks;

  WOOTZ_DEVICE Share(const GemmPhase& g, int result) : warp_tile(result % g.warp_tiles), part(result / g.warp_tiles) {
    const Range own{part * g.part_size, min((part + 1) * g.part_size, g.units())};
    slots = g.slots ? own : Range{0, 1}, k_blocks = g.slots ? Range{0, g.k_blocks} : own;
  }

  /// Of a leftover result.
  WOOTZ_DEVICE void narrow_to(const GemmPhase& g, int segment) {
    auto narrowed = [&](Range whole) {
      const int begin = whole.begin + segment * g.leftovers.segment_size;
      return Range{begin, min(begin + g.leftovers.segment_size, whole.end)};
    };
    if (g.adds_slots) {
      slots = narrowed(slots);
    } else {
      k_blocks = narrowed(k_blocks);
    }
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

/// Calls `copy(stage, expert, warp tile, K blocks, whether they end a slot)` for each of the block's stages.
template <class Copy>
WOOTZ_DEVICE void fill_stages(Producer& p, const GemmPhase& g, Copy copy) {
  const int first = first_result(p, g);
#pragma unroll 1
  for (int result = first - (first < g.leftovers.blocks ? p.blocks : 0); result < g.results; result += p.blocks) {
    Share share(g, result < 0 ? g.results + first / g.leftovers.segments : result);
    if (result < 0) share.narrow_to(g, first % g.leftovers.segments);
    const Ends last = result + p.blocks < g.results ? Ends::result : Ends::phase;
#pragma unroll 1
    for (int slot = share.slots.begin; slot < share.slots.end; ++slot) {
      const SlotChoice choice(p, g, slot);
#pragma unroll 1
      for (int k_block = share.k_blocks.begin; k_block < share.k_blocks.end; k_block += g.stage_tiles) {
        const int left = share.k_blocks.end - k_block, count = min(left, int{g.stage_tiles});
        const Ends ends = count < left ? Ends::nothing : (slot + 1 < share.slots.end ? Ends::slot : last);
        const StageHeader::Order order{count, g.adds_slots * slot * g.k_blocks + k_block, choice.weight, ends};
        p.fill_by_tma([&](Producer::Stage stage) {
          copy(stage, choice.expert, share.warp_tile, Range{k_block, k_block + count}, count == left);
          shared<StageHeader>(stage.header).order = order;
        });
      }
    }
  }
}

WOOTZ_DEVICE void load_tiled(Producer& p, const GemmPhase& g) {
  constexpr int kScaleBytes = sizeof(StageHeader::scales);
  const int64_t warp_tile_bytes = int64_t{g.k_blocks} * g.tile_bytes;
  fill_stages(p, g, [&](Producer::Stage stage, int expert, int warp_tile, Range k_blocks, bool ends) {
    const char* matrix = g.weights + expert * g.expert_pitch;
    stage.copy(stage.address, matrix + warp_tile * warp_tile_bytes + int64_t{k_blocks.begin} * g.tile_bytes,
               k_blocks.size() * g.tile_bytes);
    if (g.has_row_scales && ends) {
      stage.copy(stage.header + offsetof(StageHeader, scales),
                 matrix + g.warp_tiles.value() * warp_tile_bytes + warp_tile * kScaleBytes, kScaleBytes);
    }
  });
}

/// A row of block scales may begin anywhere, so the aligned vectors around it are copied.
WOOTZ_DEVICE void load_row_major(Producer& p, const GemmPhase& g) {
  const RowMajor& r = g.rows();
  const auto& descriptor = *reinterpret_cast<const TmaDescriptor*>(p.s.tape + r.descriptor);
  if (r.descriptor > p.s.last_descriptor && elect()) (&descriptor - 1)->prefetch();
  if (p.block == 0 && r.rounding.fixed) prefetch_line(r.rounding.fixed);
  fill_stages(p, g, [&](Producer::Stage stage, int expert, int warp_tile, Range k_blocks, bool ends) {
    const int first_pair = warp_tile * kWarpTilePairs;
    stage.full.expect(g.stage_tiles * g.tile_bytes);
    descriptor.copy(stage.address, {0, expert * r.expert_pairs + first_pair, 0, k_blocks.begin}, stage.full,
                    Eviction::first);
    if (!r.scales || !(r.block_scales || ends)) return;
    for (int run = 0; run < 2; ++run) {
      const int row = (first_pair * r.pair_rows + run * r.run_rows) >> r.row_shift, to = run * kWarpTilePairs;
      const float* from =
          r.scales + int64_t{expert} * r.expert_scales + int64_t{row} * r.row_scales + r.block_scales * k_blocks.begin;
      const int before = reinterpret_cast<uintptr_t>(from) / 4 % 4;
      stage.copy(stage.header + offsetof(StageHeader, scales) + 4 * to, from - before,
                 4 * (r.block_scales ? round_up(before + k_blocks.size(), 4) : kWarpTilePairs));
      shared<StageHeader>(stage.header).first_scales[run] = !r.block_scales && r.pair_rows > 1 ? run : to + before;
    }
  });
}

WOOTZ_DEVICE void run(Producer& p, const GemmPhase& g) {
  if (p.block == 0) p.prefetch(g.x.norm.weight, g.x.mail.bytes);
  if (g.adds_slots) p.await_weights();
  p.window = g.window;
  g.row_major ? load_row_major(p, g) : load_tiled(p, g);
}

/// A consumer's sums. Every column of the `mma` has the token, so lane 4g + t can take those of pair 8 * (t % 2) + g.
template <int kTurns>
struct Sums {
  const int half = lane_index() % 2, pair = 8 * half + lane_index() / 4;
  float acc[kTurns][2][1][4] = {};
  float2 sum = {};

  WOOTZ_DEVICE void promote(float2 scales, float factor) {
    float2 own = {};
    for (auto& [first, second] : acc) {
      own = {own.x + (half ? second[0][0] : first[0][0]), own.y + (half ? second[0][2] : first[0][2])};
      for (int i = 0; i < 4; ++i) first[0][i] = second[0][i] = 0;
    }
    sum = {fmaf(own.x, scales.x * factor, sum.x), fmaf(own.y, scales.y * factor, sum.y)};
  }

  template <class T>
  WOOTZ_DEVICE void hand_over(Consumer<T>& c) {
    c.hand_over([&](SharedAddress to) {
      if (c.lane % 4 < 2) shared<float2>(to + pair * sizeof(float2)) = sum;
    });
    sum = {};
  }
};

/// The main loop for all the block's results, where a warp takes whole tiles.
template <class Loader, class T>
WOOTZ_DEVICE void multiply_tiled(Consumer<T>& c) {
  constexpr int kTurns = tiles_per_stage(Loader::kInfo) / kConsumers;
  Sums<kTurns> sums;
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
    const StageHeader::Order order = c.header().order;
    const float2 scales =
        Loader::kRowScales ? reinterpret_cast<const float2*>(c.header().scales)[sums.pair] : float2{1, 1};
    const SharedAddress x = c.x() + x_offset<Loader>(order.first_k_block + c.warp, 1, 0);
    auto load = [&](int turn) { return Loader(stage + (turn * kConsumers + c.warp) * Loader::kTileBytes, 0); };
    auto take = [&](int turn, const Loader& weights) {
      mma_k_block<1>(sums.acc[turn], weights,
                     [&](int, int bits) { return (x ^ bits) + turn * kConsumers * kRowBytes; });
    };
    if constexpr (kTurns == 2) {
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
    sums.promote(scales, order.weight * Loader::kFactor);
    if (order.ends != Ends::slot) sums.hand_over(c);
    if (order.ends == Ends::phase) return;
  }
}

/// The same for a row-major weight and 16-bit activations. Two warps share a tile.
template <class Loader, bool kBlockScales, class T>
WOOTZ_DEVICE void multiply_row_major(Consumer<T>& c, int pair_rows) {
  const int tile = c.warp / 2;
  Sums<1> sums;
#pragma unroll 1
  while (true) {
    const SharedAddress stage = c.await_stage();
    const StageHeader::Order order = c.header().order;
    const bool has_tile = tile < order.tiles, promotes = kBlockScales ? has_tile : order.ends != Ends::nothing;
    float2 scales = {1, 1};
    if (const int index = kBlockScales ? tile : sums.pair * pair_rows; Loader::kFp8 && promotes)
      scales = {c.header().scale(0, index), c.header().scale(1, index)};
    if (has_tile) {
      const SharedAddress x = c.x() + x_offset<Loader>((order.first_k_block + tile) * Loader::kXLines, 1, 0);
      mma_slice<1>(sums.acc[0], Loader(stage + tile * Loader::kTileBytes, 0), c.warp % 2,
                   [&](int, int bits) { return x ^ bits; });
    }
    c.release_stage();
    if (promotes) sums.promote(scales, order.weight * Loader::kFactor);
    if (order.ends > Ends::slot) sums.hand_over(c);
    if (order.ends == Ends::phase) return;
  }
}

/// The same for FP8 by FP8, which `wgmma` reads where it lies. A warpgroup stacks two tiles as its 64 rows, so a warp
/// has one side of one. The lines of x are its columns, of which lane 4g + t needs that of the t-th tile.
template <bool kBlockScales, class T>
WOOTZ_DEVICE void multiply_codes(Consumer<T>& c, int pair_rows) {
  constexpr int kTileBytes = kWarpTileRows * kRowBytes;
  const int tile = c.warp / 2, side = c.warp % 2, first_tile = tile & -2, pair = c.lane / 4;
  float of_slot[2] = {}, sums[2] = {};  // Of that pair, and of the one 8 further.
#pragma unroll 1
  while (true) {
    const SharedAddress stage = c.await_stage();
    const StageHeader::Order order = c.header().order;
    const wgmma::Operand weights(stage + first_tile * kTileBytes), x(c.x_codes(order.first_k_block + first_tile));
    float acc[8];
    wgmma::begin();
    wgmma::multiply<E4M3, /*kAdd=*/false>(acc, weights, x);
#pragma unroll
    for (int at = wgmma::kDepthBytes; at < kRowBytes; at += wgmma::kDepthBytes)
      wgmma::multiply<E4M3>(acc, weights + at, x + at);
    wgmma::commit();
    const float x_scale = c.x_scale(order.first_k_block + min(tile, order.tiles - 1));
    const float factor = kBlockScales ? x_scale * c.header().scale(side, tile) : x_scale;
    float row_scales[2] = {1, 1};
    for (int i = 0; !kBlockScales && order.ends != Ends::nothing && i < 2; ++i)
      row_scales[i] = c.header().scale(side, (pair + 8 * i) * pair_rows);
    wgmma::wait<0>(), wgmma::hold(acc);
    c.release_stage();
    for (int i = 0; i < 2; ++i) of_slot[i] = tile < order.tiles ? fmaf(acc[2 * i], factor, of_slot[i]) : of_slot[i];
    if (order.ends == Ends::nothing) continue;
    for (int i = 0; i < 2; ++i) sums[i] = fmaf(std::exchange(of_slot[i], 0), row_scales[i] * order.weight, sums[i]);
    if (order.ends == Ends::slot) continue;
    c.hand_over([&](SharedAddress to) {
      for (int i = 0; i < 2; ++i) {
        const float sum = std::exchange(sums[i], 0);
        if (c.lane % 4 == tile % 2)
          shared<float2>(to + (pair + 8 * i) * sizeof(float2)) = side ? float2{0, sum} : float2{sum, 0};
      }
    });
    if (order.ends == Ends::phase) return;
  }
}

template <class T>
WOOTZ_DEVICE void run(Consumer<T>& c, const GemmPhase& g) {
  if (first_result(c, g) >= g.results) return;
  const int format = g.format;
  const bool codes = g.rounds(), follows_choice = g.slots && !g.adds_slots;
  const float fixed = codes ? g.rows().rounding.fixed_scale(0) : 1;
  receive_x(c, g.x);
  if (codes && !follows_choice) round_x(c, g.rows(), fixed);
  c.sync();
  Formats::at(format, [&]<class Format>() {
    constexpr FormatInfo kInfo = Format::kInfo;
    if constexpr (kInfo.tiled && (kInfo.dtype == DType::none || !kIsFloat16<T>)) {
      multiply_tiled<typename Format::template Loader<T>>(c);
    } else if constexpr (!kInfo.tiled && !kInfo.has_group_scales()) {
      if (kInfo.promotes() && codes) return multiply_codes<kInfo.block_scales>(c, g.rows().pair_rows);
      multiply_row_major<typename Format::template Loader<T>, kInfo.block_scales>(c, g.rows().pair_rows);
    }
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
    if (g.part_size < g.units()) {
      send(f.lane < kWarpTilePairs, g.out + 2 * mail.bytes + 4 * pair, word);
    } else {
      addends.x += float(residual[0]), addends.y += float(residual[1]);
    }
  }
  return addends;
}

/// The sums of a leftover result, from its first segment's.
WOOTZ_DEVICE float2 receive_segments(const GemmPhase& g, const float* first) {
  Letter<1> letters[2 * kMostSegments];
  for (int i = 0; i < 2 * kMostSegments; ++i)
    letters[i] = {i / 2 < g.leftovers.segments.value(), first + i / 2 * kWarpTileRows + i % 2};
  receive(letters);
  float sums[2] = {};
  for (int i = 0; i < 2 * kMostSegments; ++i) sums[i % 2] += letters[i].as<float>();
  return {sums[0], sums[1]};
}

/// It finishes any leftover result while the consumers are at their last.
template <class T>
WOOTZ_DEVICE void run(Finisher<T>& f, const GemmPhase& g) {
  const Gate gate = g.gate;
  char* const out = g.out;
  const int first = first_result(f, g);
  float* const segment = g.leftovers.sums + first * kWarpTileRows + 2 * f.pair;
  bool owes = first < g.leftovers.blocks;
  if (owes) {
    const float2 sums = f.take_sums();
    send(f.lane < kWarpTilePairs, segment, sums.x, sums.y);
    owes = first % g.leftovers.segments == 0;
  }
#pragma unroll 1
  for (int next = first; next < g.results;) {
    const bool is_leftover = owes && next + f.blocks >= g.results;
    const int result = is_leftover ? g.results + first / g.leftovers.segments : std::exchange(next, next + f.blocks);
    owes &= !is_leftover;
    const float2 addends = load_addends(f, g, Share(g, result));
    const float2 sums = is_leftover ? receive_segments(g, segment) : f.take_sums();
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
