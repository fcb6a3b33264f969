#include "gemm/operands.h"

#include "core/view.h"
#include "epilogue/quantizer.h"
#include "formats/format.h"

namespace wootz {

void check_spec(const Check& check, const WeightSpec& spec) {
  check.that(spec.n >= 0 && spec.k >= 0 && spec.n <= kMaxExtent && spec.k <= kMaxExtent, "the weight is [", spec.n,
             ", ", spec.k, "], expected extents from 0 to 2^30");
  check.that(!spec.gated || spec.n % 2 == 0, "the gated weight has ", spec.n, " rows, expected an even number");
  check.that(spec.activations == Precision::unquantized || (spec.activations == Precision::fp8 && is_fp8(spec)) ||
                 (spec.activations == Precision::nvfp4 && spec.format == WeightFormat::nvfp4),
             "the activations' precision is ", static_cast<int64_t>(spec.activations),
             ", expected 0 or the weight's own");
}

void check_packed(const Check& check, const char* name, const Tensor& packed, const WeightSpec& spec) {
  check.that(spec.format == WeightFormat::nvfp4, "the weight's format is ", static_cast<int64_t>(spec.format),
             ", expected nvfp4 (", static_cast<int64_t>(WeightFormat::nvfp4), ")");
  check.tensor(name, packed, DType::uint8, {packed_size(spec)});
  check.aligned(name, packed);
}

void check_weight(const Check& check, const Tensor& weight, const Tensor& scales, const WeightSpec& spec, DType dtype) {
  if (!is_quantized(spec)) return check.tensor("weight", weight, dtype, {spec.n, spec.k});
  if (!is_fp8(spec)) return check_packed(check, "weight", weight, spec);
  check.tensor("weight", weight, DTypes(DType::float8_e4m3) | DType::uint8, {spec.n, spec.k});
  if (spec.format == WeightFormat::fp8) return check.tensor("weight_scales", scales, DType::float32, {spec.n});
  check.that(spec.block_rows > 0 && std::has_single_bit(static_cast<uint64_t>(spec.block_rows)), "block_rows is ",
             spec.block_rows, ", expected a power of two");
  check.tensor("weight_scales", scales, DType::float32, {ceil_div(spec.n, spec.block_rows), k_blocks_of(spec)});
}

void check_stack(const Check& check, const Tensor& weights, const Tensor& scales, const WeightSpec& spec, DType dtype,
                 int64_t count) {
  auto first_of = [&](const char* name, const Tensor& stack) {
    check.that(!stack || (stack.dims > 1 && stack.dims <= 3 && stack.shape[0] == count), name, " has ", stack.dims,
               " dimensions and ", stack.shape[0], " entries, expected a stack of ", count);
    return select(stack, 0, 0);
  };
  const Tensor first = first_of("weight", weights), first_scales = first_of("weight_scales", scales);
  if (count == 0) return;
  check.note("weight", weights), check.note("weight_scales", scales);
  check_weight(check, first, first_scales, spec, dtype);
  check.that(spec.format != WeightFormat::nvfp4 || rows_aligned(16, weights), "weight has stride ", weights.strides[0],
             ", expected a multiple of 16");
}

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
  const int64_t groups = spec.format == WeightFormat::fp8_block && scales.shape[1] != 1 ? k_blocks_of(spec) : 1;
  check.tensor("x_scales", scales, DType::float32, {scales.shape[0] == 1 ? 1 : tokens, groups}, kAnyStrides);
}

}  // namespace wootz
