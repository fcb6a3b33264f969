#include "ops/linear/tiled/kernel.cuh"

namespace wootz {
namespace {

template <int kIndex>
using BlockScaled = RowMajorProduct<E4M3, kIndex, true>;
template <int kIndex>
using RowScaled = RowMajorProduct<E4M3, kIndex>;

}  // namespace

void launch_tiled_fp8(Context& context, const LinearArgs& args, const TilePlan& plan) {
  constexpr int kShapes = std::size(kRowMajorShapes);
  if (args.spec.format == WeightFormat::fp8_block) return launch_tiled<BlockScaled, kShapes>(context, args, plan);
  launch_tiled<RowScaled, kShapes>(context, args, plan);
}

}  // namespace wootz
