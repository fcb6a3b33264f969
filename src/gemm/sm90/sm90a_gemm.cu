#include "device/wgmma.cuh"
#include "gemm/kernels.h"
#include "gemm/sm90/descriptors.cuh"
#include "gemm/sm90/params.cuh"

namespace wootz {
namespace {

TmaDescriptor describe_results(const LinearArgs& args, const Sm90Config& config, const TileShape& shape) {
  const int rows = shape.swapped() ? config.tokens : kWgmmaM / wgmma::kWarps;
  if (!args.out_scale) return describe_rows(args.out, rows);
  return {args.out.data,
          row_bytes(args.out),
          {{args.out.shape[0], row_pitch(args.out), rows}, {}, {}},
          /*swizzle=*/false,
          shape.rows() / 2};
}

void run(Context& context, const LinearArgs& args, const DeviceInfo& device) {
  const Sm90Plan plan = plan_sm90_gemm(args, device, context.settings().variant);
  with_format(args.spec, [&]<class Format>() {
    if constexpr (Format::kInfo.mainloop != MainloopKind::none) {
      launch_sm90_gemm<Format>(context, args, plan.main);
      if (plan.tail) launch_sm90_gemm<Format>(context, args, *plan.tail);
    }
  });
}

}  // namespace

Sm90GemmParams::Sm90GemmParams(const LinearArgs& args, const Sm90Config& config, const TileShape& shape)
    : weights(describe_weights(args.weight, args.spec, shape.rows() / (config.multicast == Multicast::weights ? 2 : 1),
                               shape.depth())),
      out(config.tma_store ? describe_results(args, config, shape) : TmaDescriptor{}),
      config(config),
      epilogue(args),
      scales(args),
      tokens(static_cast<int>(args.x.shape[0])),
      pairs(static_cast<int>(ceil_div(args.spec.n, 2))),
      k_blocks(static_cast<int>(k_blocks_of(args.spec))),
      has_scales(wootz::has_scales(args)),
      pairs_become(form_of_results(args)),
      cluster(config.cluster()),
      splits(config.splits),
      sharers(config.sharers(shape)),
      band_tiles(config.band * config.row_tiles),
      band_height(config.band),
      last_band_height(std::max(config.token_tiles % config.band, 1)),
      peers(args.reduce) {
  for (int last = 0; last < 2; ++last) {
    const int rows = last ? tokens % config.tokens : (tokens < config.tokens ? 0 : config.tokens);
    x_rows[last] = config.multicast == Multicast::x ? round_up(rows, 16) / 2 : rows;
    if (rows) x[last] = describe_rows(args.x, x_rows[last]);
  }
}

void sm90a_linear(Context& context, const LinearArgs& args) { run(context, args, context.info()); }

void sm90a_invariant_linear(Context& context, const LinearArgs& args) {
  DeviceInfo device = context.info();
  device.batch_invariant = 1;
  run(context, args, device);
}

}  // namespace wootz
