// Bound by latency, so each token has a warp.

#include "device/launch.cuh"
#include "ops/route/token_router.cuh"

namespace wootz {
namespace {

constexpr int kWarps = 2;

template <int kOwn>
__global__ void __launch_bounds__(kWarps* kWarp) route_kernel(const __grid_constant__ Router r, Divisor group_size) {
  __shared__ typename TokenRouter<kOwn>::Scratch scratch[kWarps];
  warm_parameters(r);
  // The experts have nothing to load any sooner, and their blocks would crowd onto the SMs that are free.
  pdl::wait(), pdl::release();
  const int warp = warp_index();
  if (const int64_t token = int64_t{blockIdx.x} * kWarps + warp; token < r.tokens) {
    TokenRouter<kOwn> router(r, scratch[warp], token);
    router.choose(group_size), router.weigh();
  }
}

template <int kOwn = 1>
void launch_route(Context& context, const Router& router) {
  if constexpr (kOwn * kWarp < kMaxRoutedExperts) {
    if (router.experts > kOwn * kWarp) return launch_route<2 * kOwn>(context, router);
  }
  const Grid grid{.blocks = ceil_div(router.tokens, kWarps), .threads = kWarps * kWarp};
  launch<route_kernel<kOwn>>(context, grid, router, Divisor(router.group_size));
}

}  // namespace

void cuda_route(Context& context, const RouteArgs& args) { launch_route(context, Router(args)); }

}  // namespace wootz
