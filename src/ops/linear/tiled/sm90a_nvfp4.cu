#include "ops/linear/tiled/kernel.cuh"
#include "ops/linear/tiled/packed_product.cuh"

namespace wootz {
namespace {

template <int kIndex>
struct InFloat16 : PackedProduct<Float16, kPackedShapes[kIndex]> {
  using InFloat16::PackedProduct::PackedProduct;
};

template <int kIndex>
struct InBFloat16 : PackedProduct<BFloat16, kPackedShapes[kIndex]> {
  using InBFloat16::PackedProduct::PackedProduct;
};

}  // namespace

void launch_tiled_nvfp4(Context& context, const LinearArgs& args, const TilePlan& plan) {
  constexpr int kShapes = std::size(kPackedShapes);
  if (args.x.dtype == DType::float16) return launch_tiled<InFloat16, kShapes>(context, args, plan);
  launch_tiled<InBFloat16, kShapes>(context, args, plan);
}

}  // namespace wootz
