// What goes before a pass: prefix sums over its requests, and from them the work tiles of a queue.

#include "attention/kernels.h"
#include "attention/params.cuh"
#include "device/pdl.cuh"
#include "device/reduce.cuh"

namespace wootz {
namespace {

constexpr int kThreads = 256;

/// Returns the most that this thread has added.
template <class Weigh>
WOOTZ_DEVICE int add_up(int64_t* prefix_sums, int count, Weigh weigh) {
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
      if (i == warp && request < count) prefix_sums[request] = before + own;
    }
    __syncthreads();
  }
  return most;
}

/// A plan is the prefix sums of the keys, and then the most that one request has.
__global__ void plan_kernel(const __grid_constant__ Batch batch, int64_t* plan) {
  pdl::release_and_wait();
  const int most = block_reduce(add_up(plan, batch.count(), [&](int i) { return batch.decoded_keys(i); }), Max{});
  if (threadIdx.x == 0) plan[batch.count()] = most;
}

__global__ void count_tiles_kernel(const __grid_constant__ Batch batch, const __grid_constant__ Schedule s,
                                   int64_t* prefix_sums) {
  pdl::release_and_wait();
  if (threadIdx.x == 0) *s.claimed = 0;
  add_up(prefix_sums, s.requests, [&](int request) {
    const int queries = batch.tokens(request).size();
    return s.pass.queries.contains(queries) ? ceil_div(queries * s.group.value(), s.config.rows) : 0;
  });
}

/// A request's heads go in sections whose keys stay in L2, and in each the tiles with the most keys go first.
WOOTZ_DEVICE void take_queued(WorkTile& work, const Batch& batch, const Schedule& s, unsigned place) {
  int request = 0;
  for (int last = s.requests - 1; request < last;) {
    const int middle = (request + last) / 2;
    s.prefix_sums[middle] <= place / s.kv_heads ? request = middle + 1 : last = middle;
  }
  const unsigned start = request ? s.prefix_sums[request - 1] : 0, tiles = s.prefix_sums[request] - start,
                 heads = s.kv_heads.value();
  const unsigned section = clamp<unsigned>(s.l2_keys / (batch.keys(request) + 1U), 1, heads);
  place -= start * heads;
  const unsigned first_head = place / (section * tiles) * section, own_heads = min(section, heads - first_head);
  place -= first_head * tiles;
  work.request = request, work.kv_head = first_head + place % own_heads;
  work.length = batch.keys(request);
  work.take_rows(s.group, batch.tokens(request), tiles - 1 - place / own_heads, s.config.rows);
  const Range top = work.visible(batch, s.group, 0), bottom = work.visible(batch, s.group, work.rows);
  work.keys = {top.begin, bottom.end}, work.unmasked = {bottom.begin, top.end};
}

/// Work tiles with a count of 0 end the queue. One whose index is past its count is skipped.
__global__ void queue_kernel(const __grid_constant__ Batch batch, const __grid_constant__ Schedule s) {
  const unsigned ticket = blockIdx.x * kThreads + threadIdx.x;
  pdl::release_and_wait();
  const unsigned tiles = min(s.prefix_sums[s.requests - 1] * s.kv_heads.value(), int64_t{s.most_tiles});
  const unsigned splits = clamp<int>(s.config.blocks / max(tiles, 1), 1, s.most_splits);
  WorkTile work{};
  if (ticket / splits < tiles) {
    take_queued(work, batch, s, ticket / splits);
    const int origin = work.keys.begin & -s.config.keys, keys = max(work.keys.end - origin, 1);
    const int64_t each = max(ceil_div(keys, splits * s.config.keys), s.config.least) * s.config.keys;
    work.index = ticket % splits, work.count = ceil_div(keys, static_cast<int>(each));
    work.first_slot = ticket - work.index;
    auto cut = [&](int i) {
      return static_cast<int>(clamp<int64_t>(origin + i * each, work.keys.begin, work.keys.end));
    };
    work.keys = {cut(work.index), cut(work.index + 1)};
  }
  if (ticket < s.blocks) s.queue[ticket] = work;
  if (ticket < s.partials.slots) s.splits[ticket] = work;
}

constexpr Grid kOneBlock{.blocks = 1, .threads = kThreads};

}  // namespace

void prepare_pass(const Context& context, const Attention& a, const Schedule& schedule) {
  auto* prefix_sums = const_cast<int64_t*>(schedule.prefix_sums);  // They lie in the workspace.
  if (schedule.pass.balanced) return launch<plan_kernel>(context, kOneBlock, Batch(a), prefix_sums);
  launch<count_tiles_kernel>(context, kOneBlock, Batch(a), schedule, prefix_sums);
  launch<queue_kernel>(context, {.blocks = ceil_div(schedule.blocks, kThreads), .threads = kThreads}, Batch(a),
                       schedule);
}

void cuda_attention_plan(Context& context, const AttentionPlanArgs& args) {
  launch<plan_kernel>(context, kOneBlock, Batch(args), data_of<int64_t>(args.plan));
}

}  // namespace wootz
