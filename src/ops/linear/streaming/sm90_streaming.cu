#include "ops/linear/kernels.h"
#include "ops/linear/streaming/bulk_feed.cuh"
#include "ops/linear/streaming/kernel.cuh"

namespace wootz {
namespace {

template <bool kPacked>
using UsualFeed = BulkFeed<std::conditional_t<kPacked, PackedSource, RowSource>>;

template <bool kPacked>
using InvariantFeed = BulkFeed<std::conditional_t<kPacked, PartedSource, RowSource>>;

}  // namespace

void sm90_linear(Context& context, const LinearArgs& args) { run_streaming<UsualFeed>(context, args, context.info()); }

void sm90_invariant_linear(Context& context, const LinearArgs& args) {
  const Tiling tiling = choose_invariant_tiling(args.spec, args.x.shape[0], context.info(), Neighbours::of(args));
  with_ordered_format(args.spec, args.x.dtype, [&]<class Format>() {
    launch_streaming<Format, InvariantFeed<Format::kPacked>, kFewTokens>(context, args, tiling);
  });
}

}  // namespace wootz
