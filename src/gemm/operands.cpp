#include "gemm/operands.h"
#include "core/table.h"

#include "core/view.h"
#include "epilogue/quantizer.h"
#include "formats/format.h"

namespace wootz {

void check_x(const Check& check, const Tensor& x, const Tensor& scales, const WeightSpec& spec,
             const Tensor& group_scales, bool swizzled) {
  if (group_scales) {
    check.that(spec.activations == Precision::nvfp4,
               "x_group_scales is given, expected it only with NVFP4 activations");
    check_nvfp4(check, "x", x, group_scales, swizzled, x.shape[0], spec.k);
  } else {
    const DTypes dtypes = spec.activations == Precision::fp8 ? DType::float8_e4m3 : check.matrix_dtypes();
    check.tensor("x", x, dtypes, {kAny, spec.k});
  }
  const int64_t tokens = x.shape[0];
  check.that(tokens <= kMaxExtent, "x has ", tokens, " rows, expected at most 2^30");
  if (spec.activations == Precision::unquantized) {
    return check.that(!scales, "x_scales is given, expected none for a weight with 16-bit activations");
  }
  const int64_t groups = info_of(spec).block_scales && scales.shape[1] != 1 ? k_blocks_of(spec) : 1;
  check.tensor("x_scales", scales, DType::float32, {scales.shape[0] == 1 ? 1 : tokens, groups}, kAnyStrides);
}

std::string linear_problem(const LinearArgs& args) {
  const WeightSpec& spec = args.spec;
  return name_problem("linear",
                      {tokens_of_problem(args.x.shape[0]), spec.n, spec.k, static_cast<int64_t>(spec.format),
                       static_cast<int64_t>(spec.activations), spec.gated, args.activation != Activation::none,
                       bool(args.residual), bool(args.normalized), size_of(args.out.dtype)});
}

}  // namespace wootz
