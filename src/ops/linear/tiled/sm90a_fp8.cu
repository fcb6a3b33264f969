#include "ops/linear/tiled/fp8_product.cuh"
#include "ops/linear/tiled/kernel.cuh"

namespace wootz {
namespace {

template <int kIndex>
using BlockScaled = Fp8Product<kIndex, true>;
template <int kIndex>
using RowScaled = Fp8Product<kIndex, false>;

}  // namespace

void launch_tiled_fp8(Context& context, const LinearArgs& args, const TilePlan& plan) {
  constexpr int kShapes = std::size(kFp8Shapes);
  if (args.spec.format == WeightFormat::fp8_block) return launch_tiled<BlockScaled, kShapes>(context, args, plan);
  launch_tiled<RowScaled, kShapes>(context, args, plan);
}

}  // namespace wootz
