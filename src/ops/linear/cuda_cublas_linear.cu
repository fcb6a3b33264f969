#include "core/cublas.h"
#include "ops/linear/kernels.h"

namespace wootz {

void cublas_linear(Context& context, const LinearArgs& args) {
  if (!cublas::multiply(context, args.out, args.x, args.weight, args.bias)) cuda_linear(context, args);
}

}  // namespace wootz
