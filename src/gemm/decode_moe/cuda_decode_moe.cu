// The experts for a few tokens, in two launches and with no sort. The bound is the time to read the chosen weights.
//
// In the first kernel, blocks share out the warp tiles of all chosen experts, and activate their sums. In the second, a
// block has one warp tile of every chosen expert, so it can add up each token's results in order. Activations are
// quantised as they arrive in shared memory.
//
// The first kernel releases the second only after its own wait. So the second may read the routing, and with it start
// on its weights, while the first still runs.

#include <utility>

#include "device/launch.cuh"
#include "device/pdl.cuh"
#include "gemm/decode_moe/kernel.cuh"

namespace wootz {
namespace {

constexpr int kThreads = kDecodeWarps * kWarp;

/// Registers for a third let the second kernel start beside two blocks of the first. Widening rows needs those.
template <class Format>
constexpr int kSmBlocks = Format::kXLines > 1 ? 2 : 3;

/// By all threads. `expert_of(row)` is negative for a row that is not used.
template <class Expert>
WOOTZ_DEVICE void find_row_scales(const DecodeParams& p, int rows, Expert expert_of) {
  if (!p.row_scaled) return;
  for (int row = threadIdx.x; row < rows; row += kThreads) {
    const int expert = max(expert_of(row), 0);
    row_scale(p.layout, row) =
        p.x_scales ? *p.x_scales.at(row, 0) : (p.rounding.fixed ? p.rounding.fixed_scale(expert) : 0);
  }
  __syncthreads();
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
    for (const uint4& vector : vectors) largest = fmaxf(largest, RowVector(vector, p.dtype).largest());
    const uint32_t bits = __reduce_max_sync(~0U, bit_cast<uint32_t>(largest));
    if (lane_index() == 0) atomicMax(reinterpret_cast<uint32_t*>(&row_scale(p.layout, row)), bits);
  }
  __syncthreads();
  for (int row = threadIdx.x; row < rows; row += kThreads) {
    row_scale(p.layout, row) = p.rounding.measured_scale(row_scale(p.layout, row));
  }
  __syncthreads();
}

WOOTZ_DEVICE uint16_t narrow(float value, DType dtype) { return make_pair(dtype, value, 0); }

WOOTZ_DEVICE float upcast(uint16_t bits, DType dtype) {
  return dtype == DType::float16 ? float(bit_cast<Float16>(bits)) : float(bit_cast<BFloat16>(bits));
}

template <class Format>
__global__ void __launch_bounds__(kThreads, kSmBlocks<Format>) gate_up_kernel(const __grid_constant__ DecodeParams p) {
  WarpWork<Format, Projection::gate_up> share{p};
  share.groups.clear();
  warm_parameters(p);
  pdl::wait();

  share.count_items(share.groups.layout());
  WarpConsumer consumer(share);
  consumer.start([&] { find_row_scales(p, p.routing.tokens, [](int) { return 0; }); });
  // The second kernel's weights are to queue behind these.
  await_copies<1>(), pdl::release();
  consumer.run([&](int slot, int pair, float gate, float value) {
    if (pair < p.spec.n / 2) p.out.row(slot)[pair] = narrow(p.gate(gate, value), p.dtype);
  });
}

template <class Format>
__global__ void __launch_bounds__(kThreads, kSmBlocks<Format>) down_kernel(const __grid_constant__ DecodeParams p) {
  const Routing& routing = p.routing;
  WarpWork<Format, Projection::down> share{p};
  const Groups& groups = share.groups;
  auto weight = [&](int slot) -> float& {
    return shared<float>(dynamic_shared_memory() + p.layout.slot_weights + 4 * slot);
  };
  // Of the block's warp tile, in shared memory if there is room.
  const bool near = p.layout.results >= 0;
  uint16_t* const results = near ? &shared<uint16_t>(dynamic_shared_memory() + p.layout.results)
                                 : p.results + int64_t{blockIdx.x} * routing.slots * kWarpTileRows;
  groups.clear();
  for (int slot = threadIdx.x; slot < routing.slots; slot += kThreads) {
    weight(slot) = routing.weight_of(routing.token_of(slot), slot % routing.by_token);
  }

  // A warp will add up a token's warp tile.
  const int lane = lane_index(), column = blockIdx.x * kWarpTileRows + lane;
  auto load_residual = [&](int token) -> uint16_t {
    return p.residual && token < routing.tokens && column < p.spec.n ? p.residual.row(token)[column] : 0;
  };
  uint16_t residual;
  share.count_items(groups.layout());
  WarpConsumer consumer(share);
  consumer.start([&] {
    warm_parameters(p);
    pdl::wait();
    pdl::release();
    residual = load_residual(share.warp);
    find_row_scales(p, routing.slots, [&](int slot) -> int { return groups.slot_expert(slot); });
  });
  consumer.run([&](int slot, int pair, float first, float second) {
    reinterpret_cast<uint32_t*>(results)[slot * kWarpTilePairs + pair % kWarpTilePairs] =
        narrow(first, p.dtype) | narrow(second, p.dtype) << 16;
  });
  const Round round = p.peers ? p.peers.round() : Round{};
  __syncthreads();

#pragma unroll 1
  for (int token = share.warp; token < routing.tokens; token += kDecodeWarps) {
    const uint16_t own = std::exchange(residual, load_residual(token + kDecodeWarps));
    float sum = 0;
#pragma unroll 9
    for (int slot = token * routing.token_slots; slot < (token + 1) * routing.token_slots; ++slot) {
      const bool real = groups.slot_expert(slot) >= 0;
      sum = fmaf(real ? weight(slot) : 0, upcast(real ? results[slot * kWarpTileRows + lane] : 0, p.dtype), sum);
    }
    const uint32_t total = narrow(sum + upcast(own, p.dtype), p.dtype);
    if (p.peers) {
      const uint32_t word = total | __shfl_down_sync(~0U, total, 1) << 16;
      if (lane % 2 == 0) p.peers.send(round, token, 2 * column, word);
    } else if (column < p.spec.n) {
      p.out.row(token)[column] = total;
    }
  }
}

template <class Format>
void launch_decode(Context& context, const MoeArgs& args, const DeviceInfo& device) {
  const Buffers buffers(args);
  const DecodeParams first(args, Projection::gate_up, buffers, device), second(args, Projection::down, buffers, device);
  const int64_t items = int64_t{first.layout.most_groups} * first.warp_tiles.value(), sms = device.sms;
  const int64_t blocks = clamp(ceil_div(items, kDecodeWarps >> first.layout.split_shift), std::min(items, sms),
                               sms * first.layout.blocks_per_sm);
  const int64_t warp_tiles = second.warp_tiles.value();
  const int least_memory = blocks > sms + sms / 4 ? shared_memory_to_admit(2, device) : 0;
  const int down_memory = std::max(least_memory, warp_tiles <= sms ? lone_shared_memory(device) : 0);
  launch<gate_up_kernel<Format>>(context, {blocks, kThreads, std::max(first.layout.shared_memory, least_memory)},
                                 first);
  launch<down_kernel<Format>>(context, {warp_tiles, kThreads, std::max(second.layout.shared_memory, down_memory)},
                              second);
}

}  // namespace

void cuda_direct_moe(Context& context, const MoeArgs& args) {
  const bool fp8 = args.down.spec.activations == Precision::fp8;
  with_format(args.down.spec, fp8 ? DType::float8_e4m3 : args.out.dtype,
              [&]<class Format>() { launch_decode<Format>(context, args, context.info()); });
}

void cuda_invariant_direct_moe(Context& context, const MoeArgs& args) {
  DeviceInfo device = context.info();
  device.batch_invariant = 1;
  with_ordered_format(args.down.spec, args.out.dtype,
                      [&]<class Format>() { launch_decode<Format>(context, args, device); });
}

}  // namespace wootz
