#include "gemm/cpu.h"

#include "core/parallel.h"
#include "gemm/kernels.h"

namespace wootz {

void cpu_linear(Context& context, const LinearArgs& args) {
  const int64_t items = ceil_div(args.x.shape[0], kCpuBlockTokens) * warp_tiles_of(args.spec);
  with_isa(context.info(), [&]<Isa kIsa>() {
    parallel_for(context, items, args.x.elements() * args.spec.n,
                 [&](int64_t begin, int64_t end) { simd_gemm<kIsa>(args, begin, end); });
  });
}

void cpu_linear_per_head(Context& context, const LinearArgs& args) {
  for (int64_t head = 0; head < args.x.shape[1]; ++head) cpu_linear(context, BatchedGemm{args}.at(head));
}

}  // namespace wootz
