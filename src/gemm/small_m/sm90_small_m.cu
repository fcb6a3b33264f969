#include "gemm/kernels.h"
#include "gemm/small_m/kernel.cuh"

namespace wootz {
namespace {

template <class Loader, template <int> class Tiled>
using Producer = TmaProducer<Loader, std::conditional_t<Loader::kTiled, Tiled<Loader::kTileBytes>, RowSource>>;

template <class Loader>
using UsualProducer = Producer<Loader, TiledSource>;

}  // namespace

void sm90_linear(Context& context, const LinearArgs& args) {
  run_small_m<UsualProducer>(context, args, context.info());
}

void sm90_invariant_linear(Context& context, const LinearArgs& args) {
  const SmallMConfig config =
      choose_invariant_small_m_config(args.spec, args.x.shape[0], context.info(), Neighbours::of(args));
  with_loader</*kInOrder=*/true>(args.spec, args.x.dtype, [&]<class Loader>() {
    launch_small_m<Loader, Producer<Loader, SplitKSource>, kFewTokens>(context, args, config);
  });
}

}  // namespace wootz
