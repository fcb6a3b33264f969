// A counting sort of the slots, where a block places its own share. It counts them all itself, unless they are so many
// that a kernel before it should tally each share. The bound is latency.
//
// Further blocks of that launch round x, and ask L2 for weights.
//
// The order of an expert's rows varies from run to run. No result depends on it.

#include "device/launch.cuh"
#include "device/pdl.cuh"
#include "device/prefetch.cuh"
#include "device/reduce.cuh"
#include "gemm/routing.h"
#include "ops/moe/round.cuh"

namespace wootz {
namespace {

constexpr int kMaxThreads = 1024, kMostUntallied = 4096;

/// So many tiles of x stay in L2 while their weight passes.
constexpr int kBandTiles = 12;

struct ListWriter {
  TileList list;
  Divisor unit, tile_tokens;

  ListWriter(const TileList& list, TileRule rule) : list(list), unit(rule.unit), tile_tokens(rule.tokens) {}

  WOOTZ_DEVICE int tiles_for(int rows) const { return (rows + tile_tokens.value() - 1) / tile_tokens; }

  WOOTZ_DEVICE void write(int first_tile, int expert, int first_row, int rows) const {
    const int tiles = tiles_for(rows), units = (rows + unit.value() - 1) / unit;
    const int fewest = units / tiles, fuller = units % tiles;
    // Bands are as even as tiles.
    const int band = ceil_div(tiles, ceil_div(tiles, kBandTiles));
    for (int i = 0, row = 0; i < tiles; ++i) {
      const int count = min((fewest + (i < fuller)) * unit.value(), rows - row), place = i % band;
      list.tiles[first_tile + i] = {expert, first_row + row, count, int16_t(place),
                                    int16_t(min(tiles - i + place, band))};
      row += count;
    }
  }
};

struct GroupParams {
  Routing routing;
  int32_t *rows, *tokens, *experts, *row_count, *tallies;
  ListWriter writers[2];
  int share, sorters;
};

/// The first experts' weights, and the blocks that ask L2 for them.
struct Ahead {
  const char* data;
  int bytes = 0, blocks = 0;

  Ahead(const Tensor& weights, int64_t wanted, int64_t sms) : data(data_of<const char>(weights)) {
    // Tiled weights have their scales between them.
    const int64_t each = weights.shape[1] * weights.shape[2] * size_of(weights.dtype), pitch = row_pitch(weights);
    if (pitch >= each && pitch < 2 * each) bytes = static_cast<int>(std::min(wanted, (weights.shape[0] - 1) * pitch));
    if (bytes > 0) blocks = static_cast<int>(sms);
  }

  WOOTZ_DEVICE void fetch(int block) const {
#if __CUDA_ARCH__ >= 900
    if (warp_index() == 0) prefetch_paced(data, bytes, 8 << 10, block, blocks, [] { return false; });
#endif
  }
};

/// By all threads. Gives `total` plus the values of earlier threads, and then adds all to it.
WOOTZ_DEVICE int64_t running_sum(int64_t value, int64_t& total) {
  __shared__ int64_t of_warp[kWarp];
  const int warp = warp_index();
  const int64_t within = warp_scan(value);
  __syncthreads();
  if (lane_index() == kWarp - 1) of_warp[warp] = within;
  __syncthreads();
  const int64_t own = lane_index() < blockDim.x / kWarp ? of_warp[lane_index()] : 0, through = warp_scan(own);
  const int64_t before = total + __shfl_sync(~0U, through - own, warp) + within - value;
  total += __shfl_sync(~0U, through, kWarp - 1);
  return before;
}

/// By all threads. Adds 1 to `counts_of(slot)[expert]` for each slot of a range.
template <class Counts>
WOOTZ_DEVICE void count_slots(const Routing& routing, int first, int end, Counts counts_of) {
  constexpr int kBatch = 4;
#pragma unroll 1
  for (int slot = first + threadIdx.x; slot < end; slot += kBatch * blockDim.x) {
    int experts[kBatch];
    for (int i = 0, at = slot; i < kBatch; ++i, at += blockDim.x) experts[i] = at < end ? routing.expert_of(at) : -1;
    for (int i = 0, at = slot; i < kBatch; ++i, at += blockDim.x) {
      if (experts[i] >= 0) atomicAdd(counts_of(at) + experts[i], 1);
    }
  }
}

__global__ void __launch_bounds__(kMaxThreads) tally_kernel(const __grid_constant__ GroupParams p) {
  const int experts = p.routing.experts, first = blockIdx.x * p.share;
  int* const counts = &shared<int>(dynamic_shared_memory());
  for (int i = threadIdx.x; i < experts; i += blockDim.x) counts[i] = 0;
  __syncthreads();
  pdl::release_and_wait();
  count_slots(p.routing, first, min(first + p.share, p.routing.slots), [&](int) { return counts; });
  __syncthreads();
  for (int i = threadIdx.x; i < experts; i += blockDim.x) p.tallies[blockIdx.x * experts + i] = counts[i];
}

WOOTZ_DEVICE void sort_share(const GroupParams& p) {
  const Routing& routing = p.routing;
  // For each expert: the slots before this block's share, and the others.
  int* const earlier = &shared<int>(dynamic_shared_memory());
  int* const later = earlier + routing.experts;
  for (int i = threadIdx.x; i < 2 * routing.experts; i += blockDim.x) earlier[i] = 0;
  __syncthreads();
  pdl::wait();

  const int first = blockIdx.x * p.share, end = min(first + p.share, routing.slots);
  if (p.tallies) {
#pragma unroll 4
    for (unsigned i = threadIdx.x; i < p.sorters * routing.experts; i += blockDim.x) {
      atomicAdd((i / routing.experts < blockIdx.x ? earlier : later) + i % routing.experts, p.tallies[i]);
    }
  } else {
    count_slots(routing, 0, routing.slots, [&](int slot) { return slot < first ? earlier : later; });
  }
  __syncthreads();

  // The first two blocks write a list each.
  const ListWriter& writer = p.writers[blockIdx.x % 2];
  int64_t total = 0;  // Tiles in the high half, rows in the low.
#pragma unroll 1
  for (int expert = threadIdx.x; expert - int(threadIdx.x) < routing.experts; expert += blockDim.x) {
    const int rows = expert < routing.experts ? earlier[expert] + later[expert] : 0;
    const int64_t before = running_sum(int64_t{writer.tiles_for(rows)} << 32 | rows, total);
    if (rows > 0) earlier[expert] += int(before);
    if (rows > 0 && blockIdx.x < 2) writer.write(int(before >> 32), expert, int(before), rows);
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) *p.row_count = int(total);
  if (blockIdx.x < 2 && threadIdx.x == 0) *writer.list.count = int(total >> 32), *writer.list.claimed = 0;
  __syncthreads();

  for (int slot = first + threadIdx.x; slot < end; slot += blockDim.x) {
    const int expert = routing.expert_of(slot), row = expert >= 0 ? atomicAdd(earlier + expert, 1) : -1;
    p.rows[slot] = row;
    if (row >= 0) p.tokens[row] = routing.token_of(slot), p.experts[row] = expert;
  }
}

__global__ void __launch_bounds__(kMaxThreads)
    group_kernel(const __grid_constant__ GroupParams p, Ahead ahead, const __grid_constant__ RoundParams round) {
  pdl::release();
  const int other = blockIdx.x - p.sorters;
  if (other < 0) return sort_share(p);
  if (other < ahead.blocks) return ahead.fetch(other);
  pdl::wait();
  round_span(round, other - ahead.blocks);
}

struct BatchParams {
  const int32_t* counts;
  int32_t *tokens, *experts, *row_count;
  ListWriter writers[2];
  int batches, capacity, max_rows;
};

/// Batches need no sorting. The two blocks write a list each, and share the rows.
__global__ void __launch_bounds__(kMaxThreads) batches_kernel(const __grid_constant__ BatchParams p) {
  int* const starts = &shared<int>(dynamic_shared_memory());
  pdl::release_and_wait();
  const ListWriter& writer = p.writers[blockIdx.x];
  int64_t total_rows = 0, total_tiles = 0;
#pragma unroll 1
  for (int expert = threadIdx.x; expert - int(threadIdx.x) < p.batches; expert += blockDim.x) {
    const int count = expert < p.batches ? clamp(p.counts[expert], 0, p.capacity) : 0;
    const int first = int(min(running_sum(count, total_rows), int64_t{p.max_rows})),
              rows = min(count, p.max_rows - first);
    const int first_tile = int(running_sum(writer.tiles_for(rows), total_tiles));
    if (rows > 0) writer.write(first_tile, expert, first, rows);
    if (expert < p.batches) starts[expert] = first;
  }
  if (threadIdx.x == 0) {
    *p.row_count = starts[p.batches] = int(min(total_rows, int64_t{p.max_rows}));
    *writer.list.count = int(total_tiles), *writer.list.claimed = 0;
  }
  __syncthreads();
  for (int expert = 2 * warp_index() + blockIdx.x; expert < p.batches; expert += 2 * blockDim.x / kWarp) {
    for (int row = starts[expert] + lane_index(); row < starts[expert + 1]; row += kWarp)
      p.tokens[row] = row - starts[expert], p.experts[row] = expert;
  }
}

}  // namespace

void group_batches(Context& context, const BatchedMoeArgs& args, const Buffers& b, const TileRules& rules) {
  const int batches = int(args.x.shape[0]), max_rows = int(args.max_rows);
  launch<batches_kernel>(context, {2, std::min(batches * kWarp, kMaxThreads), (batches + 1) * int64_t{sizeof(int)}},
                         BatchParams{data_of<const int32_t>(args.counts),
                                     b.tokens,
                                     b.experts,
                                     b.row_count,
                                     {{b.lists[0], rules[0]}, {b.lists[1], rules[1]}},
                                     batches,
                                     int(std::min(args.x.shape[1], args.max_rows)),
                                     max_rows});
}

void group_slots(Context& context, const MoeArgs& args, const Buffers& b, const TileRules& rules,
                 const Errands& errands) {
  const Routing routing(args);
  const int blocks = clamp(ceil_div(routing.slots, kMaxThreads), 2, kMaxSorters);
  const int threads = std::min(round_up(std::max(routing.slots, routing.experts), kWarp), kMaxThreads);
  Grid grid{blocks, threads, 2 * routing.experts * int64_t{sizeof(int)}};
  const GroupParams params{routing,
                           b.rows,
                           b.tokens,
                           b.experts,
                           b.row_count,
                           routing.slots > kMostUntallied ? b.tallies : nullptr,
                           {{b.lists[0], rules[0]}, {b.lists[1], rules[1]}},
                           ceil_div(routing.slots, blocks),
                           blocks};
  if (params.tallies) launch<tally_kernel>(context, grid, params);

  const Ahead ahead(args.gate_up.weight, errands.ahead_bytes, context.info().sms);
  ScaledRows unused = b.x;
  const auto round = RoundParams::of(args, b, {args.x, args.x_scales}, errands.rounded_x ? *errands.rounded_x : unused,
                                     Rounding::of_x(args), RowOrder::tokens);
  grid.blocks += ahead.blocks + (errands.rounded_x ? round.blocks(threads / kWarp) : 0);
  launch<group_kernel>(context, grid, params, ahead, round);
}

}  // namespace wootz
