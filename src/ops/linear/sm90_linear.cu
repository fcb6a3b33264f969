#include "ops/linear/bulk_feed.cuh"
#include "ops/linear/kernels.h"

namespace wootz {

void sm90_linear(Context& context, const LinearArgs& args) { run_streaming<BulkFeed>(context, args, context.info()); }

}  // namespace wootz
