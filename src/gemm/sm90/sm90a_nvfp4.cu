#include "gemm/sm90/kernel.cuh"
#include "gemm/sm90/mainloop.cuh"

namespace wootz {
namespace {

template <int kIndex>
struct InFloat16 : DequantizeMainloop<Float16, kDequantizeShapes[kIndex]> {
  using InFloat16::DequantizeMainloop::DequantizeMainloop;
};

template <int kIndex>
struct InBFloat16 : DequantizeMainloop<BFloat16, kDequantizeShapes[kIndex]> {
  using InBFloat16::DequantizeMainloop::DequantizeMainloop;
};

}  // namespace

void launch_nvfp4_gemm(Context& context, const LinearArgs& args, const Sm90Config& config) {
  constexpr int kShapes = std::size(kDequantizeShapes);
  if (args.x.dtype == DType::float16) return launch_sm90_gemm<InFloat16, kShapes>(context, args, config);
  launch_sm90_gemm<InBFloat16, kShapes>(context, args, config);
}

}  // namespace wootz
