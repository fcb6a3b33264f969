// The batched GEMM: the small-M GEMM for a stack of weights. A block finds its tile of tokens, and moves to that tile's
// weight.

#include "core/divisor.h"
#include "gemm/kernels.h"
#include "gemm/problem.h"
#include "gemm/small_m/kernel.cuh"

namespace wootz {
namespace {

/// The bytes from one weight's operands to the next's.
struct Steps {
  int64_t x, out, residual, weight, scales, bias;

  explicit Steps(const LinearArgs& args)
      : x(across(args.x)),
        out(across(args.out)),
        residual(across(args.residual)),
        weight(row_pitch(args.weight)),
        scales(row_pitch(args.weight_scales)),
        bias(row_pitch(args.bias)) {}

  static int64_t across(const Tensor& rows) { return rows.dims == 3 ? bytes_of(rows).strides[1] : 0; }
};

template <class Loader, int kTokenTiles, class Producer = CpAsyncProducer<Loader>>
__global__ void __maxnreg__((small_m_registers<Loader, Producer, kTokenTiles>()))
    batched_kernel(const __grid_constant__ SmallMParams<Producer> first, Steps steps, TokenTiles list, Divisor groups,
                   Divisor token_blocks) {
  const int index = blockIdx.x / groups, first_token = index % token_blocks * first.config.block_tokens;
  TokenTile tile{index / token_blocks, first_token, min(first.tokens - first_token, first.config.block_tokens)};
  if (list.tiles) {
    pdl::wait();
    if (index >= *list.count) return;
    tile = list.tiles[index];
  }

  SmallMParams<Producer> p = first;
  auto move = [&]<class T>(T*& pointer, int64_t step) {
    if (pointer) pointer += tile.matrix * (step / int64_t{sizeof(T)});
  };
  Epilogue& e = p.epilogue;
  p.producer.move(tile.matrix * steps.x, tile.matrix * steps.weight);
  move(e.out.data, steps.out), move(e.residual.data, steps.residual), move(e.bias, steps.bias);
  move(e.row_scales, steps.scales), move(p.scales.weight.data, steps.scales);
  SmallMGemm<OwnLaunch, Loader, Producer, kTokenTiles>({}, p, blockIdx.x % groups, tile.first, tile.count).run();
}

}  // namespace

void cuda_batched_gemm(Context& context, const BatchedGemm& gemm, int tile_tokens) {
  const LinearArgs first = gemm.at(0);
  const int64_t token_blocks = ceil_div(first.x.shape[0], tile_tokens);
  const int64_t tiles = gemm.tiles.tiles ? gemm.tiles.most : token_blocks * gemm.args.weight.shape[0];
  DeviceInfo share = context.info();
  share.features &= ~(feature::clusters | feature::bulk_copy);
  share.sms = std::max<int64_t>(share.sms / tiles, 1);
  const SmallMConfig config = choose_small_m_config(first.spec, tile_tokens, share);

  with_loader(first.spec, first.x.dtype, [&]<class Loader>() {
    SmallMParams<CpAsyncProducer<Loader>> params(first, config);
    params.epilogue.gate = gemm.gate;
    auto run = [&]<int kTokens>() {
      launch<batched_kernel<Loader, kTokens / kTileTokens>>(context, params.grid(tiles), params, Steps(gemm.args),
                                                            gemm.tiles, Divisor(config.groups), Divisor(token_blocks));
    };
    constexpr int kWide = wide_batched_tokens(Loader::kInfo);
    tile_tokens == kFewTokens ? run.template operator()<kFewTokens>() : run.template operator()<kWide>();
  });
}

void cuda_linear_per_head(Context& context, const LinearArgs& args) {
  // Small tiles leave half the SM to the next kernel, which is worth reading a weight a few times from L2.
  const bool few = args.x.shape[0] <= kManyTokens;
  cuda_batched_gemm(context, {args, {args.activation}}, few ? kFewTokens : wide_batched_tokens(info_of(args.spec)));
}

}  // namespace wootz
