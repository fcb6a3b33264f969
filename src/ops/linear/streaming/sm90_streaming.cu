#include "ops/linear/kernels.h"
#include "ops/linear/streaming/bulk_feed.cuh"
#include "ops/linear/streaming/kernel.cuh"

namespace wootz {

void sm90_linear(Context& context, const LinearArgs& args) { run_streaming<BulkFeed>(context, args, context.info()); }

}  // namespace wootz
