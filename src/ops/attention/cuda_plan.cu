// What goes before a pass: running sums over its requests, and from them the pieces of a queue.

#include "device/pdl.cuh"
#include "device/reduce.cuh"
#include "ops/attention/kernels.h"
#include "ops/attention/params.cuh"

namespace wootz {
namespace {

constexpr int kThreads = 256;

/// Returns the most that this thread has added.
template <class Weigh>
WOOTZ_DEVICE int add_up(int64_t* sums, int count, Weigh weigh) {
  __shared__ int64_t of_warp[kThreads / kWarp];
  int64_t before = 0;
  int most = 0;
  for (int first = 0; first < count; first += kThreads) {
    const int request = first + threadIdx.x, warp = threadIdx.x / kWarp, weight = request < count ? weigh(request) : 0;
    const int64_t own = warp_scan<int64_t>(weight);
    most = max(most, weight);
    if (lane_index() == kWarp - 1) of_warp[warp] = own;
    __syncthreads();
    for (int i = 0; i < kThreads / kWarp; before += of_warp[i++]) {
      if (i == warp && request < count) sums[request] = before + own;
    }
    __syncthreads();
  }
  return most;
}

/// A plan is the running sums of the keys, and then the most that one request has.
__global__ void plan_kernel(const __grid_constant__ Batch batch, int64_t* plan) {
  pdl::release_and_wait();
  const int most = block_reduce(add_up(plan, batch.count(), [&](int i) { return batch.decoded_keys(i); }), Max{});
  if (threadIdx.x == 0) plan[batch.count()] = most;
}

__global__ void count_tiles_kernel(const __grid_constant__ Batch batch, const __grid_constant__ Schedule s,
                                   int64_t* sums) {
  pdl::release_and_wait();
  if (threadIdx.x == 0) *s.claimed = 0;
  add_up(sums, s.requests, [&](int request) {
    const int queries = batch.tokens(request).size();
    return s.pass.queries.contains(queries) ? ceil_div(queries * s.group.value(), s.team.rows) : 0;
  });
}

/// A request's heads go in sections whose keys stay in L2, and in each the tiles with the most keys go first.
WOOTZ_DEVICE void take_queued(Piece& piece, const Batch& batch, const Schedule& s, unsigned place) {
  int request = 0;
  for (int last = s.requests - 1; request < last;) {
    const int middle = (request + last) / 2;
    s.sums[middle] <= place / s.kv_heads ? request = middle + 1 : last = middle;
  }
  const unsigned start = request ? s.sums[request - 1] : 0, tiles = s.sums[request] - start, heads = s.kv_heads.value();
  const unsigned section = clamp<unsigned>(s.l2_keys / (batch.keys(request) + 1U), 1, heads);
  place -= start * heads;
  const unsigned first_head = place / (section * tiles) * section, own_heads = min(section, heads - first_head);
  place -= first_head * tiles;
  piece.request = request, piece.kv_head = first_head + place % own_heads;
  piece.length = batch.keys(request);
  piece.take_rows(s.group, batch.tokens(request), tiles - 1 - place / own_heads, s.team.rows);
  const Range top = piece.visible(batch, s.group, 0), bottom = piece.visible(batch, s.group, piece.rows);
  piece.keys = {top.begin, bottom.end}, piece.unmasked = {bottom.begin, top.end};
}

/// Pieces with a count of 0 end the queue. One whose index is past its count is skipped.
__global__ void queue_kernel(const __grid_constant__ Batch batch, const __grid_constant__ Schedule s) {
  const unsigned ticket = blockIdx.x * kThreads + threadIdx.x;
  pdl::release_and_wait();
  const unsigned tiles = min(s.sums[s.requests - 1] * s.kv_heads.value(), int64_t{s.most_tiles});
  const unsigned splits = clamp<int>(s.team.blocks / max(tiles, 1), 1, s.most_splits);
  Piece piece{};
  if (ticket / splits < tiles) {
    take_queued(piece, batch, s, ticket / splits);
    const int origin = piece.keys.begin & -s.team.keys, keys = max(piece.keys.end - origin, 1);
    const int64_t each = max(ceil_div(keys, splits * s.team.keys), s.team.least) * s.team.keys;
    piece.index = ticket % splits, piece.count = ceil_div(keys, static_cast<int>(each));
    piece.first_slot = ticket - piece.index;
    auto cut = [&](int i) {
      return static_cast<int>(clamp<int64_t>(origin + i * each, piece.keys.begin, piece.keys.end));
    };
    piece.keys = {cut(piece.index), cut(piece.index + 1)};
  }
  if (ticket < s.blocks) s.queue[ticket] = piece;
  if (ticket < s.partials.slots) s.parts[ticket] = piece;
}

constexpr Grid kOneBlock{.blocks = 1, .threads = kThreads};

}  // namespace

void prepare_pass(const Context& context, const Attention& a, const Schedule& schedule) {
  auto* sums = const_cast<int64_t*>(schedule.sums);  // They lie in the workspace.
  if (schedule.pass.balanced) return launch<plan_kernel>(context, kOneBlock, Batch(a), sums);
  launch<count_tiles_kernel>(context, kOneBlock, Batch(a), schedule, sums);
  launch<queue_kernel>(context, {.blocks = ceil_div(schedule.blocks, kThreads), .threads = kThreads}, Batch(a),
                       schedule);
}

void cuda_attention_plan(Context& context, const AttentionPlanArgs& args) {
  launch<plan_kernel>(context, kOneBlock, Batch(args), data_of<int64_t>(args.plan));
}

}  // namespace wootz
