#include "ops/linear/tiled/kernel.cuh"

namespace wootz {
namespace {

template <int kIndex>
using InFloat16 = RowMajorProduct<Float16, kIndex>;
template <int kIndex>
using InBFloat16 = RowMajorProduct<BFloat16, kIndex>;

}  // namespace

void launch_tiled_16bit(Context& context, const LinearArgs& args, const TilePlan& plan) {
  constexpr int kShapes = std::size(kRowMajorShapes);
  if (args.x.dtype == DType::float16) return launch_tiled<InFloat16, kShapes>(context, args, plan);
  launch_tiled<InBFloat16, kShapes>(context, args, plan);
}

}  // namespace wootz
