#include "ops/linear/tiled/fp8_product.cuh"
#include "ops/linear/tiled/kernel.cuh"

namespace wootz {
namespace {

template <int kIndex>
struct BlockScaled : Fp8Product<kFp8Shapes[kIndex], true> {
  using BlockScaled::Fp8Product::Fp8Product;
};

template <int kIndex>
struct RowScaled : Fp8Product<kFp8Shapes[kIndex], false> {
  using RowScaled::Fp8Product::Fp8Product;
};

}  // namespace

void launch_tiled_fp8(Context& context, const LinearArgs& args, const TilePlan& plan) {
  constexpr int kShapes = std::size(kFp8Shapes);
  if (args.spec.format == WeightFormat::fp8_block) return launch_tiled<BlockScaled, kShapes>(context, args, plan);
  launch_tiled<RowScaled, kShapes>(context, args, plan);
}

}  // namespace wootz
