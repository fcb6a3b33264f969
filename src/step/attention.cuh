// Attention as a phase, with rope and the cache write before it, and the combine after it.
//
// A KV head's steps of 32 keys are dealt to its blocks, newest first, and by each block to its splits. The cached keys
// arrive ahead of time, as weights do. The token's own is written over its row in the first step. Splits send their
// partial results to the blocks that combine them, 32 columns each.
#pragma once

#include "attention/kv_loader.cuh"
#include "attention/step_products.cuh"
#include "ops/rope/eights.cuh"
#include "step/roles.cuh"

namespace wootz::persistent {

/// The steps of the keys that the token sees, and this block's place among those that share them.
struct KeySteps {
  Range keys;
  int count;
  int kv_head, rank;

  WOOTZ_DEVICE KeySteps(const Role& role, const AttentionPhase& a)
      : kv_head(role.block % a.kv_heads), rank(role.block / a.kv_heads) {
    const auto [queries, length] = a.batch.request(0);
    keys = queries.size() > 0 ? a.batch.visible(length - 1, length) : Range{0, 0};
    count = uniform(keys.size() > 0 ? (first_key(0) - (keys.begin & -kStepKeys)) / kStepKeys + 1 : 0);
  }

  WOOTZ_DEVICE int first_key(int step) const { return ((keys.end - 1) & -kStepKeys) - step * kStepKeys; }
  WOOTZ_DEVICE int splits(const AttentionPhase& a) const { return min(count, a.splits()); }
};

using KeyTile = RowTile<kStepKeys>;

/// A step's keys and then its values lie as tiles of up to 256 columns. Narrow ones share a stage.
template <int kDim>
struct StepTiles {
  static constexpr int kColumns = std::min(kDim, stage_columns(kDim)), kOfSide = kDim / kColumns;
  static constexpr int kOfStage = stage_columns(kDim) / kColumns;

  WOOTZ_DEVICE static KeyTile at(SharedAddress stage, int tile) {
    return {stage + tile % kOfStage * KeyTile::bytes(2 * kColumns)};
  }
};

/// Calls `body.operator()<kDim>()`.
template <int kDim = 64, class Body>
WOOTZ_DEVICE void with_head_dim(int dim, Body body) {
  if constexpr (is_head_dim(2 * kDim)) {
    if (dim > kDim) return with_head_dim<2 * kDim>(dim, body);
  }
  body.template operator()<kDim>();
}

template <int kDim>
WOOTZ_DEVICE void load_keys(Producer& p, const AttentionPhase& a, const KeySteps& steps) {
  using Tiles = StepTiles<kDim>;
  auto look_up = [&](int step) {
    const int key = steps.first_key(step) + p.lane;
    return a.pages.look_up(0, key, steps.keys.contains(key));
  };
  PageTable::Entry entry = look_up(steps.rank);
#pragma unroll 1
  for (int step = steps.rank; step < steps.count; step += a.head_blocks) {
    const Slot slot = a.pages.slot(std::exchange(entry, look_up(step + a.head_blocks)));
#pragma unroll 1
    for (int first = 0; first < 2 * Tiles::kOfSide; first += Tiles::kOfStage) {
      p.fill_by_lanes([&](SharedAddress stage) {
#pragma unroll
        for (int i = 0; i < Tiles::kOfStage; ++i) {
          const int tile = Tiles::kOfStage > 1 ? i : first;
          const Rows cache = a.caches[tile / Tiles::kOfSide].from_byte(tile % Tiles::kOfSide * 2 * Tiles::kColumns);
          copy_rows<kStepKeys, 2 * Tiles::kColumns, KeyTile::kPanelBytes>(
              cache, cache.index(slot, steps.kv_head), 0, Tiles::at(stage, tile).copy_target(0), Eviction::first);
        }
      });
    }
  }
}

WOOTZ_DEVICE void run(Producer& p, const AttentionPhase& a) {
  const KeySteps steps(p, a);
  p.window = kWindow;
  for (int i = 0; p.block == 0 && i < 3; ++i) p.prefetch(a.norm_weights[i], 2 * a.dim);
  if (steps.rank < a.head_blocks) with_head_dim(a.dim, [&]<int kDim>() { load_keys<kDim>(p, a, steps); });
}

/// The KV head's queries go to where x was. Its first block also takes its key and its value.
template <int kDim, class T>
WOOTZ_DEVICE void rotate_heads(const Consumer<T>& c, const AttentionPhase& a, const KeySteps& steps) {
  using Tiles = StepTiles<kDim>;
  constexpr int kLanes = Tiles::kColumns / 8, kEights = Tiles::kOfSide;
  const int vector = c.lane % kLanes, heads = a.group + (steps.rank == 0 ? 2 : 0);
  const int64_t slot = a.slots[0], position = clamp<int64_t>(a.positions[0], 0, a.last_position);
#pragma unroll 1
  for (int first = c.warp * (kWarp / kLanes); first < heads; first += kConsumerThreads / kLanes) {
    // q, k or v. If this were a `clamp`, ptxas 13.0 would get `kind == 2` wrong.
    const int head = first + c.lane / kLanes, kind = (head >= a.group) + (head > a.group);
    const Rotation rotation(8 * vector, a.half, a.interleaved, kind < 2);
    const Angles<float> angles(a.cos_sin.row(position) + rotation.first_pair, a.half, rotation.pairs);
    const char* weight = a.norm_weights[kind];
    const char* from = a.qkv[kind] + (kind ? steps.kv_head : steps.kv_head * a.group + head) * a.head_bytes[kind];
    uint4 weights[kEights + 1], vectors[kEights + 1];
    Letter<4> letters[kEights + 1];
    for (int i = 0; i <= kEights; ++i) {
      const int byte = vector * kVectorBytes + 2 * (i < kEights ? i * Tiles::kColumns : rotation.to_partner);
      weights[i] = load_vector_if(weight, weight + byte, 0), letters[i] = {head < heads, from + byte};
    }
    receive(letters);

    for (int i = 0; i <= kEights; ++i) vectors[i] = letters[i].template as<uint4>();
    normalize_and_rotate<T>(vectors, weights, {weight != nullptr, kLanes, 1.0f / kDim, a.eps, a.offset}, rotation,
                            angles);
#pragma unroll
    for (int i = 0; i < kEights; ++i) {
      if (kind == 0) {
        shared<uint4>(RowTile<kWarpRows>{c.x()}.at(head, i * kLanes + vector)) = vectors[i];
      } else if (head < heads && slot >= 0 && slot < a.cache_slots) {
        if (const int tile = (kind - 1) * kEights + i; steps.count > 0) {
          const KeyTile own = Tiles::at(c.await_stage(Tiles::kOfStage > 1 ? 0 : tile), tile);
          shared<uint4>(own.at((steps.keys.end - 1) % kStepKeys, vector)) = vectors[i];
        }
        const Rows& cache = a.caches[kind - 1];
        const uint32_t index = cache.index(uint32_t(slot) / a.page_size, uint32_t(slot) % a.page_size, steps.kv_head);
        *reinterpret_cast<uint4*>(const_cast<char*>(cache.at(index, (i * kLanes + vector) * kVectorBytes))) =
            vectors[i];
      }
    }
    __syncwarp();
  }
}

/// All consumers pass through the block's stages, and a few work on each.
template <int kDim, class T>
WOOTZ_DEVICE void attend(Consumer<T>& c, const AttentionPhase& a, const KeySteps& steps) {
  using Tiles = StepTiles<kDim>;
  constexpr int kSlices = slices_of(kDim), kDepth = Tiles::kColumns / 16, kWidth = kDim / 16 / kSlices;
  using Products = StepProducts<T, /*kFp8=*/false, kWidth>;
  using QueryTile = RowTile<kWarpRows>;
  const int own_split = c.warp / kSlices, slice = c.warp % kSlices;
  c.sync();  // All are done with x.
  rotate_heads<kDim>(c, a, steps);
  c.sync();

  const SharedAddress queries = QueryTile{c.x()}.at(min(c.lane % kWarpRows, a.group - 1), c.lane / kWarpRows);
  OnlineSoftmax softmax;
  typename Products::Accumulators acc[1] = {};
#pragma unroll 1
  for (int step = steps.rank, split = 0; step < steps.count; step += a.head_blocks) {
    typename Products::Scores scores[1] = {};
    auto take_tile = [&](SharedAddress stage, int tile) {
      if (tile < Tiles::kOfSide) {
        Products::template of_keys<kDepth>(
            scores, Tiles::at(stage, tile), [](int i) { return i; },
            [&](int i, int) { return load_matrices(QueryTile::beside(queries, 2 * (tile * kDepth + i))); });
      } else if (Tiles::kOfSide == 1 || tile == Tiles::kOfSide + slice * kWidth / kDepth) {
        softmax.hide(scores[0], steps.first_key(step), [&](int) { return steps.keys; });
        softmax.admit(scores[0], a.scale, [&](RowFactors shrink) { shrink.apply(acc[0]); });
        softmax.exponentiate(scores[0], a.scale);
        Products::of_values(acc, scores, Tiles::at(stage, tile), [&](int i) { return slice * kWidth % kDepth + i; });
      }
    };
#pragma unroll(Tiles::kOfSide > 1 ? 1 : 2)
    for (int first = 0; first < 2 * Tiles::kOfSide; first += Tiles::kOfStage) {
      const SharedAddress stage = c.await_stage();
      if (split == own_split) {
#pragma unroll
        for (int i = 0; i < Tiles::kOfStage; ++i) take_tile(stage, first + i);
      }
      c.release_stage();
    }
    split = split + 1 == a.block_splits ? 0 : split + 1;
  }

  const int split = steps.rank + own_split * a.head_blocks;
  if (split >= steps.splits(a)) return;
  float lses[2];
  const RowFactors factors = softmax.end_split(lses, 1);
#pragma unroll
  for (int half = 0; half < 2 && 8 * half < a.group; ++half) {
    const int row = lane_row(0, half), head = steps.kv_head * a.group + row;
#pragma unroll
    for (int piece = 0; piece < kWidth / 2; ++piece) {
      const int place = ((head * kSlices + slice) * (kWidth / 2) + piece) * a.splits() + split;
      send(row < a.group && c.lane % 4 == 0, a.lses + place, bit_cast<uint32_t>(lses[half]));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* own = acc[0] + 16 * piece + 4 * i + 2 * half;
        send(row < a.group, a.partials + place * kWarpTileRows + 8 * i + c.lane % 4 * 2, own[0] * factors.of[half],
             own[1] * factors.of[half]);
      }
    }
  }
}

/// Each warp weighs all the splits, and adds up some of them. Eight lanes have a split's columns.
template <class T>
WOOTZ_DEVICE void combine(Consumer<T>& c, const AttentionPhase& a, int piece, int splits) {
  constexpr int kRounds = kMostSplits / kWarp;
  static_assert(kConsumerThreads == 8 * kWarp);
  const int first = piece * a.splits(), own_split = threadIdx.x / 8;
  const float sink = a.sinks ? a.sinks[piece * kWarpTileRows / a.dim] * kLog2E : -INFINITY;
  Letter<1> lses[kRounds];
  Letter<4> partials[kRounds];
  for (int i = 0; i < kRounds; ++i) {
    lses[i] = {i * kWarp + c.lane < splits, a.lses + first + i * kWarp + c.lane, bit_cast<uint32_t>(-INFINITY)};
    partials[i] = {i * kWarp + own_split < splits, a.partials + (first + i * kWarp) * kWarpTileRows + 4 * threadIdx.x};
  }
  receive(lses, partials);

  float largest = sink;
  for (const auto& lse : lses) largest = fmaxf(largest, lse.template as<float>());
  largest = value_of(__reduce_max_sync(~0U, rank_of(largest)));
  const float shift = largest == -INFINITY ? 0 : largest;
  float total = 0, sums[4] = {};
  for (int i = 0; i < kRounds; ++i) {
    const float weight = fast_exp2(lses[i].template as<float>() - shift), own = __shfl_sync(~0U, weight, own_split);
    total += weight;
    for (int j = 0; j < 4; ++j) sums[j] = fmaf(own, partials[i].template as<std::array<float, 4>>()[j], sums[j]);
  }
  total = warp_reduce(total, Sum{}) + fast_exp2(sink - shift);
  for (float& sum : sums) {
    for (int distance : {8, 16}) sum += __shfl_xor_sync(~0U, sum, distance);
  }
  const float factor = total == 0 ? 0 : __fdividef(1, total);
  c.hand_over([&](SharedAddress to) {
    if (c.lane < 8)
      store_four(to + c.lane * sizeof(float4),
                 {sums[0] * factor, sums[1] * factor, sums[2] * factor, sums[3] * factor});
  });
}

template <class T>
WOOTZ_DEVICE void run(Consumer<T>& c, const AttentionPhase& a) {
  const KeySteps steps(c, a);
  if (steps.rank == 0 || steps.rank < min(steps.count, a.head_blocks))
    with_head_dim(a.dim, [&]<int kDim>() { attend<kDim>(c, a, steps); });
#pragma unroll 1
  for (int piece = c.block; piece < a.pieces; piece += c.blocks) combine(c, a, piece, steps.splits(a));
}

/// It then empties the partial results. Of the layers that attend alike, the one after the next sends its own there,
/// and cannot do so before it has had what this warp sends in the next.
template <class T>
WOOTZ_DEVICE void run(Finisher<T>& f, const AttentionPhase& a) {
  const int splits = KeySteps(f, a).splits(a);
  char* const out = a.out;
#pragma unroll 1
  for (int piece = f.block; piece < a.pieces; piece += f.blocks) {
    float2 gates = {1, 1};
    if (a.gates) {
      const int column = piece * kWarpTileRows + 2 * f.pair;
      Letter<1> letter[1] = {{true, a.gates + column / a.dim * a.gate_bytes + 2 * (column & (a.dim - 1))}};
      receive(letter);
      const auto logits = letter[0].as<std::array<T, 2>>();
      gates = {times_sigmoid(1, float(logits[0])), times_sigmoid(1, float(logits[1]))};
    }
    const float2 sums = f.take_sums();
    f.send_pairs(out, piece, {sums.x * gates.x, sums.y * gates.y});
  }
#pragma unroll 1
  for (int piece = f.block; piece < a.pieces; piece += f.blocks) {
    auto* lses = reinterpret_cast<uint32_t*>(a.lses + piece * a.splits());
    auto* partials = reinterpret_cast<uint4*>(a.partials + piece * a.splits() * kWarpTileRows);
#pragma unroll 1
    for (int i = f.lane; i < splits; i += kWarp) lses[i] = kEmpty;
#pragma unroll 1
    for (int i = f.lane; i < splits * kWarpTileRows / 4; i += kWarp) partials[i] = {kEmpty, kEmpty, kEmpty, kEmpty};
  }
  release_fence();
  __syncwarp();
}

}  // namespace wootz::persistent
