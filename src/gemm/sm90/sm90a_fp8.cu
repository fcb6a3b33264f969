#include "gemm/sm90/kernel.cuh"
#include "gemm/sm90/mainloop.cuh"

namespace wootz {
namespace {

template <int kIndex>
struct BlockScaled : Fp8Mainloop<kFp8Shapes[kIndex], true> {
  using BlockScaled::Fp8Mainloop::Fp8Mainloop;
};

template <int kIndex>
struct RowScaled : Fp8Mainloop<kFp8Shapes[kIndex], false> {
  using RowScaled::Fp8Mainloop::Fp8Mainloop;
};

}  // namespace

void launch_fp8_gemm(Context& context, const LinearArgs& args, const Sm90Config& config) {
  constexpr int kShapes = std::size(kFp8Shapes);
  if (args.spec.format == WeightFormat::fp8_block) return launch_sm90_gemm<BlockScaled, kShapes>(context, args, config);
  launch_sm90_gemm<RowScaled, kShapes>(context, args, config);
}

}  // namespace wootz
