#include "core/pipeline_layout.h"
#include "device/launch.cuh"
#include "gemm/decode_moe/kernel.cuh"

namespace wootz {
namespace {

/// Registers for a third let the second kernel start beside two blocks of the first. Upcasting rows needs those.
template <class Loader>
constexpr int kSmBlocks = Loader::kXLines > 1 ? 2 : 3;

template <class Loader>
__global__ void __launch_bounds__(kDecodeThreads, kSmBlocks<Loader>)
    gate_up_kernel(const __grid_constant__ DecodeParams p) {
  decode_gate_up<Loader>(OwnLaunch{}, p);
}

template <class Loader>
__global__ void __launch_bounds__(kDecodeThreads, kSmBlocks<Loader>)
    down_kernel(const __grid_constant__ DecodeParams p) {
  decode_down<Loader>(OwnLaunch{}, p);
}

template <class Loader>
void launch_decode(Context& context, const MoeArgs& args, const DecodeBuffers& buffers, const DeviceInfo& device) {
  const DecodeParams first(args, Projection::gate_up, buffers, device), second(args, Projection::down, buffers, device);
  const int64_t items = int64_t{first.config.most_groups} * first.warp_tiles.value(), sms = device.sms;
  const int64_t blocks = clamp(ceil_div(items, kDecodeWarps >> first.config.split_shift), std::min(items, sms),
                               sms * first.config.blocks_per_sm);
  const int64_t cluster = 1 + second.config.paired, down_blocks = second.warp_tiles.value() * cluster;
  const int least_memory = blocks > sms + sms / 4 ? shared_memory_to_admit(2, device) : 0;
  const int down_memory = std::max(least_memory, down_blocks <= sms ? lone_shared_memory(device) : 0);
  launch<gate_up_kernel<Loader>>(context, {blocks, kDecodeThreads, std::max(first.config.shared_memory, least_memory)},
                                 first);
  launch<down_kernel<Loader>>(
      context, {down_blocks, kDecodeThreads, std::max(second.config.shared_memory, down_memory), cluster}, second);
}

}  // namespace

void cuda_decode_moe(Context& context, const MoeArgs& args, const DecodeBuffers& buffers) {
  const bool fp8 = args.down.spec.activations == Precision::fp8;
  with_loader(args.down.spec, fp8 ? DType::float8_e4m3 : args.out.dtype,
              [&]<class Loader>() { launch_decode<Loader>(context, args, buffers, context.info()); });
}

void cuda_invariant_decode_moe(Context& context, const MoeArgs& args, const DecodeBuffers& buffers) {
  DeviceInfo device = context.info();
  device.batch_invariant = 1;
  with_loader</*kInOrder=*/true>(args.down.spec, args.out.dtype,
                                 [&]<class Loader>() { launch_decode<Loader>(context, args, buffers, device); });
}

}  // namespace wootz
