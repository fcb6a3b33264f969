// A counting sort of the slots, in one launch: every block counts them all, and then places its own share.
//
// The order of an expert's rows varies from run to run. No result depends on it.

#include "core/launch.cuh"
#include "device/pdl.cuh"
#include "device/reduce.cuh"
#include "ops/moe/grouped/passes.h"
#include "ops/moe/routing.h"

namespace wootz {
namespace {

constexpr int kMaxThreads = 1024, kMaxBlocks = 32;

/// So many tiles of x stay in L2 while their weight passes.
constexpr int kBandTiles = 8;

struct GroupParams {
  Routing routing;
  int32_t *rows, *tokens, *experts, *row_count, *tile_count;
  TokenTile* tiles;
  Divisor unit, tile_tokens;
  int share;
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

WOOTZ_DEVICE void write_tiles(const GroupParams& p, TokenTile* to, int tiles, int expert, int first_row, int rows) {
  const int unit = p.unit.value(), units = (rows + unit - 1) / p.unit, fewest = units / tiles, fuller = units % tiles;
  for (int i = 0, row = 0; i < tiles; ++i) {
    const int count = min((fewest + (i < fuller)) * unit, rows - row), place = i % kBandTiles;
    to[i] = {expert, first_row + row, count, int16_t(place), int16_t(min(tiles - i + place, kBandTiles))};
    row += count;
  }
}

__global__ void __launch_bounds__(kMaxThreads) group_kernel(const __grid_constant__ GroupParams p) {
  const Routing& routing = p.routing;
  // For each expert: the slots before this block's share, and the others.
  int* const earlier = &shared<int>(dynamic_shared_memory());
  int* const later = earlier + routing.experts;
  for (int i = threadIdx.x; i < 2 * routing.experts; i += blockDim.x) earlier[i] = 0;
  __syncthreads();
  pdl::release_and_wait();

  const int first = blockIdx.x * p.share, end = min(first + p.share, routing.slots);
  constexpr int kBatch = 8;
#pragma unroll 1
  for (int slot = threadIdx.x; slot < routing.slots; slot += kBatch * blockDim.x) {
    int experts[kBatch];
    for (int i = 0, at = slot; i < kBatch; ++i, at += blockDim.x)
      experts[i] = at < routing.slots ? routing.expert_of(at) : -1;
    for (int i = 0, at = slot; i < kBatch; ++i, at += blockDim.x) {
      if (experts[i] >= 0) atomicAdd((at < first ? earlier : later) + experts[i], 1);
    }
  }
  __syncthreads();

  int64_t total = 0;  // Tiles in the high half, rows in the low.
#pragma unroll 1
  for (int expert = threadIdx.x; expert - int(threadIdx.x) < routing.experts; expert += blockDim.x) {
    const int rows = expert < routing.experts ? earlier[expert] + later[expert] : 0;
    const int tiles = (rows + p.tile_tokens.value() - 1) / p.tile_tokens;
    const int64_t before = running_sum(int64_t{tiles} << 32 | rows, total);
    if (rows > 0) earlier[expert] += int(before);
    if (rows > 0 && blockIdx.x == 0) write_tiles(p, p.tiles + (before >> 32), tiles, expert, int(before), rows);
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) *p.row_count = int(total), *p.tile_count = int(total >> 32);
  __syncthreads();

  for (int slot = first + threadIdx.x; slot < end; slot += blockDim.x) {
    const int expert = routing.expert_of(slot), row = expert >= 0 ? atomicAdd(earlier + expert, 1) : -1;
    p.rows[slot] = row;
    if (row >= 0) p.tokens[row] = routing.token_of(slot), p.experts[row] = expert;
  }
}

}  // namespace

void group_slots(Context& context, const MoeArgs& args, const Buffers& b, TileRule rule) {
  const Routing routing(args);
  const int blocks = std::min(ceil_div(routing.slots, kMaxThreads), kMaxBlocks);
  const int threads = std::min(round_up(std::max(routing.slots, routing.experts), kWarp), kMaxThreads);
  launch<group_kernel>(context, {blocks, threads, 2 * routing.experts * int64_t{sizeof(int)}},
                       GroupParams{routing, b.rows, b.tokens, b.experts, b.row_count, b.tile_count, b.tiles,
                                   Divisor(rule.unit), Divisor(rule.tokens), ceil_div(routing.slots, blocks)});
}

}  // namespace wootz
