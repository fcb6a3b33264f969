// The checks of a product's operands, which `linear` and `moe` share.
#pragma once

#include "core/check.h"
#include "wootz/linear.h"

namespace wootz {

/// Tokens, rows and columns are counted in 32 bits. Offsets are not.
inline constexpr int64_t kMaxExtent = int64_t{1} << 30;

void check_spec(const Check& check, const WeightSpec& spec);

void check_packed(const Check& check, const char* name, const Tensor& packed, const WeightSpec& spec);

/// `dtype` is the layer's.
void check_weight(const Check& check, const Tensor& weight, const Tensor& scales, const WeightSpec& spec, DType dtype);

/// The same for `count` weights along a first dimension.
void check_stack(const Check& check, const Tensor& weights, const Tensor& scales, const WeightSpec& spec, DType dtype,
                 int64_t count);

/// Activations in the weight's precision.
void check_x(const Check& check, const Tensor& x, const Tensor& scales, const WeightSpec& spec,
             const Tensor& group_scales = {}, bool swizzled = false);

}  // namespace wootz
