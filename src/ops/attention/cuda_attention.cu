// Flash attention on `mma.sync`, for every card. Decoding is bound by reading the cache, prefill by the tensor cores.
//
// The query heads of a KV head are rows of one tile, so keys are read once for all of them. With many rows each warp
// has 16 of them and all the keys. With few, each warp has all the rows and a quarter of the keys, which it fetches
// itself, so the loop has no block barrier. K and V each have one buffer, which refills while the other is multiplied.

#include "device/copy.cuh"
#include "device/mma.cuh"
#include "device/reduce.cuh"
#include "ops/attention/merge.cuh"
#include "ops/attention/plan.h"

namespace wootz {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp;
constexpr int kMma = 16;  ///< The rows of an `mma`, its depth, and the keys that a warp fetches.
constexpr float kLog2E = 1.442695041f, kLn2 = 0.693147181f;
static_assert(kTileKeys == kWarps * kMma && kFewRows == kMma && kManyRows == kWarps * kMma);

template <class T>
struct Params {
  PagedBatch batch;
  View<const T, 3> q;
  View<const T, 4> k, v;
  AttentionOutput<T> output;
  int kv_heads, group, split_len;
  float scale, softcap;
  bool aligned;
};

/// Heads are padded with zeros to kDim values.
template <class T, int kDim, int kRows>
class AttentionBlock {
  static constexpr int kParts = kManyRows / kRows;  ///< The warps that share a row.
  static constexpr int kWarpKeys = kTileKeys / kParts;
  static constexpr int kRowBytes = 2 * kDim, kRowPieces = kRowBytes / kPieceBytes;

  // Shared memory holds K, V and Q. At the end the warps' sums replace the first two, and their statistics the third.
  static constexpr int kK = 0, kV = kTileKeys * kRowBytes, kQ = 2 * kV;

  using Scores = float[kWarpKeys / 8][4];

 public:
  static constexpr int kSharedMemory = kQ + kRows * kRowBytes;

  WOOTZ_DEVICE explicit AttentionBlock(const Params<T>& params)
      : p(params),
        warp(warp_index()),
        kv_head(blockIdx.x % p.kv_heads),
        split(blockIdx.x / p.kv_heads % p.output.splits) {}

  WOOTZ_DEVICE void run() {
    // From the last tile, because those have the most keys.
    const int tile = (gridDim.x - 1 - blockIdx.x) / p.kv_heads / p.output.splits;
    pdl::release_and_wait();
    find_rows(tile);
    if (rows <= 0) return;
    find_keys();
    if (keys.size() > 0) attend();
    __syncthreads();
    spill();
    __syncthreads();
    for (int row = warp; row < rows; row += kWarps) finish(row);
  }

 private:
  WOOTZ_DEVICE void find_rows(int tile) {
    if (p.batch.ragged()) {
      // Rounding down and adding one tile for each request leaves room for all its rows, with no prefix sum.
      auto first_tile = [&](int of) { return p.batch.first_query(of) * p.group / kRows + of; };
      request = 0;
      for (int last = p.batch.requests(); request < last;) {
        const int middle = (request + last + 1) / 2;
        first_tile(middle) <= tile ? request = middle : last = middle - 1;
      }
      tile -= first_tile(request);
    } else {
      request = tile / ceil_div(p.group, kRows);
      tile %= ceil_div(p.group, kRows);
    }
    queries = p.batch.queries(request);
    first_row = tile * kRows;
    rows = tile < 0 || tile > queries.size() * p.group / kRows ? 0 : min(queries.size() * p.group - first_row, kRows);
  }

  WOOTZ_DEVICE int token_of(int row) const { return queries.begin + (first_row + row) / p.group; }
  WOOTZ_DEVICE int head_of(int row) const { return kv_head * p.group + (first_row + row) % p.group; }
  WOOTZ_DEVICE int warp_row() const { return kParts > 1 ? 0 : warp * kMma; }
  WOOTZ_DEVICE int warp_key() const { return kParts > 1 ? warp * kMma : 0; }

  WOOTZ_DEVICE void find_keys() {
    const int length = p.batch.keys(request);
    auto visible_to = [&](int row) {
      return p.batch.visible(length - (queries.end - token_of(min(row, rows - 1))), length);
    };
    for (int i = 0; i < 2; ++i) visible[i] = visible_to(warp_row() + 8 * i + lane_index() / 4);
    const Range top = visible_to(0), bottom = visible_to(rows - 1);
    unmasked = {bottom.begin, top.end};

    const int origin = p.split_len ? 0 : top.begin / kTileKeys * kTileKeys;
    const int share = p.split_len ? p.split_len : round_up(ceil_div(bottom.end - origin, p.output.splits), kTileKeys);
    keys = {max(origin + split * share, top.begin), min(origin + (split + 1) * share, bottom.end)};
  }

  /// Of the keys that this warp fetches from the tile at `first`, the one that this lane looks up.
  WOOTZ_DEVICE Slot look_up(int first) const {
    const int key = first + warp * kMma + lane_index() % kMma;
    return keys.contains(key) ? p.batch.slot(request, key) : Slot{-1, 0};
  }

  /// Starts to copy the rows that the warp's first kCount lanes point to. Null gives zeros, so padding is never read.
  template <int kCount>
  WOOTZ_DEVICE void fetch(int buffer, const T* source) const {
    const int piece = lane_index() % kRowPieces, bytes = clamp(2 * p.output.dim - piece * kPieceBytes, 0, kPieceBytes);
    auto copy_rows = [&](bool aligned) {
#pragma unroll
      for (int first = 0; first < kCount; first += kWarp / kRowPieces) {
        const int row = first + lane_index() / kRowPieces;
        const auto* from = reinterpret_cast<const char*>(__shfl_sync(~0U, reinterpret_cast<uintptr_t>(source), row));
        const bool real = from && bytes;
        copy_piece(address(buffer, warp * kCount + row, piece),
                   real ? from + piece * kPieceBytes : static_cast<const void*>(p.q.data), real ? bytes : 0, aligned);
      }
    };
    p.aligned ? copy_rows(true) : copy_rows(false);
    commit_copies();
  }

  WOOTZ_DEVICE void fetch_cached(int buffer, const View<const T, 4>& cache, Slot slot) const {
    fetch<kMma>(buffer, slot.page < 0 ? nullptr : cache.row(slot.page, slot.offset, kv_head));
  }

  WOOTZ_DEVICE static SharedAddress address(int buffer, int row, int piece) {
    return dynamic_shared_memory() + buffer + swizzled(row, piece, kRowBytes);
  }

  /// Among the warps that use the same keys.
  WOOTZ_DEVICE static void sync_keys() { kParts > 1 ? __syncwarp() : __syncthreads(); }

  WOOTZ_DEVICE void attend() {
    int first = keys.begin / kTileKeys * kTileKeys;
    Slot slot = look_up(first);
    const int row = warp * (kRows / kWarps) + lane_index();
    fetch<kRows / kWarps>(kQ, row < rows ? p.q.row(token_of(row), head_of(row)) : nullptr);
    fetch_cached(kK, p.k, slot);
    fetch_cached(kV, p.v, slot);
    await_copies<2>();
    __syncthreads();

#pragma unroll 1
    for (; first < keys.end; first += kTileKeys) {
      const bool more = first + kTileKeys < keys.end;
      slot = look_up(first + kTileKeys);
      Scores scores = {};
      await_copies<1>();
      sync_keys();
      multiply_keys(scores);
      sync_keys();
      more ? fetch_cached(kK, p.k, slot) : commit_copies();

      scale_and_mask(scores, first);
      exponentiate(scores);
      await_copies<1>();
      sync_keys();
      multiply_values(scores);
      sync_keys();
      if (more) fetch_cached(kV, p.v, slot);
    }
  }

  WOOTZ_DEVICE void multiply_keys(Scores& scores) const {
    const int lane = lane_index();
#pragma unroll
    for (int piece = 0; piece < kRowPieces; piece += 2) {
      const uint4 q = load_matrices(address(kQ, warp_row() + lane % 16, piece + lane / 16));
#pragma unroll
      for (int i = 0; i < kWarpKeys / 8; i += 2) {
        const uint4 k = load_matrices(address(kK, warp_key() + 8 * (i + lane / 16) + lane % 8, piece + lane / 8 % 2));
        mma<T>(scores[i], q, k.x, k.y);
        mma<T>(scores[i + 1], q, k.z, k.w);
      }
    }
  }

  /// Leaves the scores as powers of two.
  WOOTZ_DEVICE void scale_and_mask(Scores& scores, int first) const {
    auto update = [&](auto change) {
#pragma unroll
      for (int i = 0; i < kWarpKeys / 2; ++i)
        scores[i / 4][i % 4] = change(scores[i / 4][i % 4], i / 4 * 8 + i % 2, i / 2 % 2);
    };
    if (p.softcap > 0) {
      update([&, inner = p.scale / p.softcap](float score, int, int) {
        return tanhf(score * inner) * (p.softcap * kLog2E);
      });
    } else {
      update([&](float score, int, int) { return score * (p.scale * kLog2E); });
    }
    if (unmasked.begin <= first && first + kTileKeys <= unmasked.end) return;
    first += warp_key() + lane_index() % 4 * 2;
    update([&](float score, int key, int row) { return visible[row].contains(first + key) ? score : -INFINITY; });
  }

  /// A step of the online softmax.
  WOOTZ_DEVICE void exponentiate(Scores& scores) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float before = largest[row];
      for (const auto& tile : scores) largest[row] = fmaxf(largest[row], fmaxf(tile[2 * row], tile[2 * row + 1]));
      largest[row] = warp_reduce<4>(largest[row], Max{});
      const float shift = largest[row] == -INFINITY ? 0 : largest[row], shrink = exp2f(before - shift);
      totals[row] *= shrink;
      for (int i = 2 * row; i < 2 * row + 2; ++i) {
        for (auto& tile : scores) totals[row] += tile[i] = exp2f(tile[i] - shift);
        for (auto& tile : sums) tile[i] *= shrink;
      }
    }
  }

  WOOTZ_DEVICE void multiply_values(const Scores& weights) {
#pragma unroll
    for (int i = 0; i < kWarpKeys / 8; i += 2) {
      auto pair = [&](int tile, int row) { return make_pair<T>(weights[tile][2 * row], weights[tile][2 * row + 1]); };
      const uint4 a = {pair(i, 0), pair(i, 1), pair(i + 1, 0), pair(i + 1, 1)};
#pragma unroll
      for (int piece = 0; piece < kRowPieces; piece += 2) {
        const uint4 v =
            load_matrices_transposed(address(kV, warp_key() + 8 * i + lane_index() % 16, piece + lane_index() / 16));
        mma<T>(sums[piece], a, v.x, v.y);
        mma<T>(sums[piece + 1], a, v.z, v.w);
      }
    }
  }

  // By kMma * warp + the warp's row. Columns are swizzled against bank conflicts.
  WOOTZ_DEVICE static SharedAddress spilled_sum(int row, int column) {
    return dynamic_shared_memory() + (row * kDim + (column ^ row % 8 * 8)) * sizeof(float);
  }
  WOOTZ_DEVICE static float2& statistics(int row) {
    return shared<float2>(dynamic_shared_memory() + kQ + row * sizeof(float2));
  }

  WOOTZ_DEVICE void spill() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = warp * kMma + 8 * half + lane_index() / 4;
      const float total = warp_reduce<4>(totals[half], Sum{});
      if (lane_index() % 4 == 0) statistics(row) = {largest[half], total};
#pragma unroll
      for (int i = 0; i < kRowPieces; ++i) {
        shared<float2>(spilled_sum(row, 8 * i + lane_index() % 4 * 2)) = {sums[i][2 * half], sums[i][2 * half + 1]};
      }
    }
  }

  /// Combines the warps' parts of a row.
  WOOTZ_DEVICE void finish(int row) const {
    float2 parts[kParts];
    float weights[kParts], top = -INFINITY, total = 0;
    for (int i = 0; i < kParts; ++i) parts[i] = statistics(row + i * kRows), top = fmaxf(top, parts[i].x);
    for (int i = 0; i < kParts; ++i)
      weights[i] = parts[i].x == top ? 1 : exp2f(parts[i].x - top), total += weights[i] * parts[i].y;
    const float inverse = 1 / total;
    p.output.store(token_of(row), head_of(row), split, (top + log2f(total)) * kLn2, [&](int column) {
      float sum = 0;
      for (int i = 0; i < kParts; ++i) sum += weights[i] * shared<float>(spilled_sum(row + i * kRows, column));
      return total == 0 ? 0 : sum * inverse;
    });
  }

  const Params<T>& p;
  const int warp, kv_head, split;
  int request, first_row, rows;  ///< Row r of a request is head r % group of its query r / group.
  Range queries;
  Range keys;      ///< This block's.
  Range unmasked;  ///< The keys that all its rows see.

  // Of the lane's two rows.
  Range visible[2];
  float largest[2] = {-INFINITY, -INFINITY}, totals[2] = {};
  float sums[kRowPieces][4] = {};
};

template <class T, int kDim, int kRows>
__global__ void __launch_bounds__(kThreads) attention_kernel(const __grid_constant__ Params<T> params) {
  AttentionBlock<T, kDim, kRows>(params).run();
}

template <class T, int kDim, int kRows>
void launch_attention(Context& context, const AttentionArgs& args, const AttentionPlan& plan) {
  const int64_t kv_heads = args.k_cache.shape[2];
  const Params<T> params{
      .batch = PagedBatch(args),
      .q = args.q,
      .k = args.k_cache,
      .v = args.v_cache,
      .output = {args, plan.splits},
      .kv_heads = static_cast<int>(kv_heads),
      .group = static_cast<int>(args.q.shape[1] / kv_heads),
      .split_len = static_cast<int>(args.split_len),
      .scale = static_cast<float>(args.scale),
      .softcap = static_cast<float>(args.softcap),
      .aligned = args.q.shape[2] % 8 == 0 && rows_aligned(kPieceBytes, args.q, args.k_cache, args.v_cache)};
  const Grid grid{.blocks = plan.tiles * plan.splits * kv_heads,
                  .threads = kThreads,
                  .shared_memory = AttentionBlock<T, kDim, kRows>::kSharedMemory};
  launch<attention_kernel<T, kDim, kRows>>(context, grid, params);
  merge_splits(context, params.output, args.q.shape[0]);
}

}  // namespace

void cuda_attention(Context& context, const AttentionArgs& args) {
  const AttentionPlan plan = plan_attention(args, context.info());
  with_16bit_type(args.q.dtype, [&]<class T>() {
    auto padded_to = [&]<int kDim>() {
      if (plan.rows == kFewRows) return launch_attention<T, kDim, kFewRows>(context, args, plan);
      launch_attention<T, kDim, kManyRows>(context, args, plan);
    };
    if (args.q.shape[2] <= 64) return padded_to.template operator()<64>();
    if (args.q.shape[2] <= 128) return padded_to.template operator()<128>();
    padded_to.template operator()<256>();
  });
}

}  // namespace wootz
