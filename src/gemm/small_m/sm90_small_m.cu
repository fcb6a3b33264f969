#include "gemm/kernels.h"
#include "gemm/small_m/kernel.cuh"
#include "gemm/small_m/producer.cuh"

namespace wootz {
namespace {

template <bool kPacked>
using UsualProducer = TmaProducer<std::conditional_t<kPacked, TiledSource, RowSource>>;

template <bool kPacked>
using InvariantProducer = TmaProducer<std::conditional_t<kPacked, SplitKSource, RowSource>>;

}  // namespace

void sm90_linear(Context& context, const LinearArgs& args) {
  run_small_m<UsualProducer>(context, args, context.info());
}

void sm90_invariant_linear(Context& context, const LinearArgs& args) {
  const SmallMConfig config =
      choose_invariant_small_m_config(args.spec, args.x.shape[0], context.info(), Neighbours::of(args));
  with_ordered_format(args.spec, args.x.dtype, [&]<class Format>() {
    launch_small_m<Format, InvariantProducer<Format::kPacked>, kFewTokens>(context, args, config);
  });
}

}  // namespace wootz
