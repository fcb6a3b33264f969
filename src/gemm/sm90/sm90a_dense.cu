#include "gemm/sm90/kernel.cuh"
#include "gemm/sm90/mainloop.cuh"

namespace wootz {
namespace {

template <int kIndex>
struct InFloat16 : DenseMainloop<Float16, kDenseShapes[kIndex]> {
  using InFloat16::DenseMainloop::DenseMainloop;
};

template <int kIndex>
struct InBFloat16 : DenseMainloop<BFloat16, kDenseShapes[kIndex]> {
  using InBFloat16::DenseMainloop::DenseMainloop;
};

}  // namespace

void launch_dense_gemm(Context& context, const LinearArgs& args, const Sm90Config& config) {
  constexpr int kShapes = std::size(kDenseShapes);
  if (args.x.dtype == DType::float16) return launch_sm90_gemm<InFloat16, kShapes>(context, args, config);
  launch_sm90_gemm<InBFloat16, kShapes>(context, args, config);
}

}  // namespace wootz
