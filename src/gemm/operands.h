// The checks of a GEMM's operands, which `linear` and `moe` share.
#pragma once

#include "core/check.h"
#include "core/view.h"
#include "formats/formats.h"
#include "wootz/linear.h"
#include "wootz/quantize.h"

namespace wootz {

/// A `Call::problem`.
std::string linear_problem(const LinearArgs& args);

/// Activations in the weight's precision.
void check_x(const Check& check, const Tensor& x, const Tensor& scales, const WeightSpec& spec,
             const Tensor& group_scales = {}, bool swizzled = false);

// NVFP4 activations that come as codes. A kernel that cannot multiply those gets their values, from the workspace.

template <class Args>
bool has_codes(const Args& args) {
  return args.x.dtype == DType::uint8;
}

template <class Args>
int64_t dequantized_size(const Args& args, int64_t k, DType dtype) {
  return has_codes(args) ? args.x.shape[0] * round_up(k, 8) * size_of(dtype) : 0;
}

/// Puts x at the start of the workspace, and leaves the rest of that.
template <class Args>
void dequantize_x(Context& context, Args& args, int64_t k, DType dtype) {
  const int64_t bytes = dequantized_size(args, k, dtype);
  Tensor x = Tensor::dense(args.workspace.data, dtype, args.x.device, {args.x.shape[0], k});
  x.strides[0] = round_up(k, 8);
  widen_nvfp4(context, {.out = x, .codes = args.x, .scales = args.x_group_scales, .swizzled = args.x_swizzled});
  args.x = x, args.x_group_scales = {};
  args.workspace.data = data_of<char>(args.workspace) + bytes, args.workspace.shape[0] -= bytes;
}

}  // namespace wootz
