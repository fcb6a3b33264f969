#include "ops/linear/tiled/dense_product.cuh"
#include "ops/linear/tiled/kernel.cuh"

namespace wootz {
namespace {

template <int kIndex>
struct InFloat16 : DenseProduct<Float16, k16BitShapes[kIndex]> {
  using InFloat16::DenseProduct::DenseProduct;
};

template <int kIndex>
struct InBFloat16 : DenseProduct<BFloat16, k16BitShapes[kIndex]> {
  using InBFloat16::DenseProduct::DenseProduct;
};

}  // namespace

void launch_tiled_16bit(Context& context, const LinearArgs& args, const TilePlan& plan) {
  constexpr int kShapes = std::size(k16BitShapes);
  if (args.x.dtype == DType::float16) return launch_tiled<InFloat16, kShapes>(context, args, plan);
  launch_tiled<InBFloat16, kShapes>(context, args, plan);
}

}  // namespace wootz
