#include "gemm/kernels.h"
#include "gemm/small_m/kernel.cuh"

namespace wootz {
namespace {

template <class Loader>
using UsualProducer =
    TmaProducer<Loader, std::conditional_t<Loader::kTiled, TiledSource<Loader::kTileBytes>, RowSource>>;

template <class Loader>
using InvariantProducer = std::conditional_t<Loader::kSmallTiles, TmaProducer<Loader, SplitKSource<Loader::kTileBytes>>,
                                             UsualProducer<Loader>>;

}  // namespace

void sm90_linear(Context& context, const LinearArgs& args) {
  run_small_m<UsualProducer>(context, args, context.info());
}

void sm90_invariant_linear(Context& context, const LinearArgs& args) {
  const SmallMConfig config =
      choose_invariant_small_m_config(args.spec, args.x.shape[0], context.info(), Neighbours::of(args));
  with_loader</*kInOrder=*/true>(args.spec, args.x.dtype, [&]<class Loader>() {
    launch_small_m<Loader, InvariantProducer<Loader>, kFewTokens>(context, args, config);
  });
}

}  // namespace wootz
