#pragma once

#include "wootz/activation.h"
#include "wootz/context.h"

namespace wootz {

struct AllReduceArgs;

enum class WeightFormat : int64_t {
  plain,      ///< A row-major [n, k] tensor that the previous kernel may still be writing.
  dense,      ///< The same, but prefetchable (see `fence`): it is loaded while the previous kernel runs.
  nvfp4,      ///< The uint8 [packed_size] tensor that `pack` wrote. Prefetchable, as all below are.
  fp8,        ///< Row-major float8_e4m3 or its bytes, with `weight_scales` [n].
  fp8_block,  ///< The same, with `weight_scales` [ceil(n / block_rows), ceil(k / 128)].
  int4,       ///< What `pack` wrote, as are those below.
  mxfp4,
  lossless,  ///< bfloat16 in about 12 bits, with every bit kept. Its activations are not float16.
};

/// What a weight's activations are multiplied in. It is settled with the weight, so no token count changes it.
enum class Precision : int64_t {
  unquantized,
  fp8,    ///< For FP8 weights. `x` comes from `quantize`.
  nvfp4,  ///< For NVFP4 weights. `x` comes from `quantize`, and may have been through `widen_nvfp4`.
};

/// Describes an [n, k] weight. It does not depend on the values.
struct WeightSpec {
  WeightFormat format = WeightFormat::plain;
  int64_t n = 0;
  int64_t k = 0;
  int64_t gated = 0;  ///< Whether the first n / 2 rows are a gate for the others.
  Precision activations = Precision::unquantized;
  int64_t block_rows = 128;  ///< A power of two. It is less than 128 where fused parts end within a block.
  int64_t power_of_two = 0;  ///< Whether callers should quantise activations with such scales.
  int64_t group = 0;         ///< The columns that share a scale in INT4: a multiple of 32, or 0 for a whole row.
  int64_t zero_points = 0;   ///< Whether INT4 has its own. Otherwise they are 8, which is faster.
};

/// The bytes of a packed quantised weight. Its layout is private to a build and a precision: never store it.
WOOTZ_API int64_t packed_size(const WeightSpec& spec);

struct PackArgs {
  Tensor out;  ///< [packed_size] uint8, aligned to 16 bytes.
  WeightSpec spec;
  /// [n, ceil(k / 2)] uint8, with the even column in the low half of a byte. NVFP4's are padded to whole groups, as
  /// `quantize` writes them. For `lossless`, the [n, k] bfloat16 values.
  Tensor codes;
  /// [n, groups]. NVFP4: float8_e4m3, for 16 columns each. MXFP4: the biased exponent as uint8, for 32 columns each.
  /// INT4: any floats, of which 11 significant bits are kept, as many as float16 has.
  Tensor scales;
  Tensor row_scales;  ///< NVFP4: [n] float32, each row's global scale, so that fused layers keep their own.
  Tensor zeros;       ///< INT4 with `zero_points`: [n, groups] uint8, from 0 to 15.
  /// `lossless`: [1] int32. It becomes 1 if the weight has too many outliers, and `out` is written only if it is still
  /// 0. Without `out`, it is all that is done.
  Tensor misfit;
};

/// Rearranges a quantised weight for `linear`, without changing a value. Ends with a `fence`.
WOOTZ_API void pack(Context& context, const PackArgs& args);

struct DequantizeArgs {
  Tensor out;     ///< [n, k], or [count, k] with `rows`: float32, or rounded to float16 or bfloat16.
  Tensor weight;  ///< Of a quantised format.
  WeightSpec spec;
  Tensor weight_scales;
  /// Optional [count] int32 or int64, as an embedding takes them. One that names no row, as -1, gives zeros.
  Tensor rows;
};

/// The values that `linear` multiplies by.
WOOTZ_API void dequantize(Context& context, const DequantizeArgs& args);

struct LinearArgs {
  Tensor out;  ///< [tokens, n], or [tokens, n / 2] with an activation. float32, or the layer's dtype.
  /// [tokens, k] in the layer's dtype: float16 or bfloat16; on the CPU, float32 too. For `Precision::fp8`, float8_e4m3.
  Tensor x;
  Tensor weight;  ///< See `WeightFormat`. Unquantised weights have the dtype of `x`.
  WeightSpec spec;
  Tensor bias;                               ///< Optional [n], in the layer's dtype.
  Tensor residual;                           ///< Optional, shaped as `out`, in the layer's dtype. May be `out`.
  Activation activation = Activation::none;  ///< silu, gelu or gelu_tanh, of a gated weight: f(gate) * values.
  Tensor weight_scales;                      ///< float32, for FP8 weights.
  /// float32 [tokens or 1, 1] with any strides, for quantised activations. With `fp8_block`, also [.., ceil(k / 128)].
  /// Those are read fastest if they lie token by token, with each column padded to a multiple of 16 bytes.
  Tensor x_scales;
  /// Optional float32 [1, 1]. `out` is then float8_e4m3, and gets the result divided by this: the next layer's `x`.
  Tensor out_scale;

  /// Optional out. It gets `rms_norm` of `x`, which is then in the layer's dtype, and is multiplied in its place. For
  /// `Precision::fp8` it is float8_e4m3, quantised by `x_scales` [1, 1].
  Tensor normalized;
  Tensor norm_weight;  ///< Optional [k].
  double eps = 1e-6;

  /// [workspace_size] uint8, aligned to 16 bytes. Unless `x` is NVFP4 codes it is optional: with less, a slower kernel
  /// runs.
  Tensor workspace;

  /// Optional, for `Precision::nvfp4`. `x` is then the codes that `quantize` wrote, and these are their groups' scales.
  /// Blackwell's tensor cores need that form, `x_swizzled`.
  Tensor x_group_scales;
  int64_t x_swizzled = 0;

  /// Optional. The result is this rank's part of that all-reduce, whose `x` is ignored. A kernel that can hands its
  /// finished tiles to the peers while it computes the rest, so `out` is then only scratch.
  const AllReduceArgs* reduce = nullptr;

  double norm_offset = 0;  ///< Added to `norm_weight`, as in `rms_norm`.

  /// A hint that small kernels come before and after it, as in a model's layer. `normalized` and `residual` imply that.
  int64_t in_layer = 0;
};

/// The bytes that `linear` can use for these arguments, and for the same with fewer tokens. Before Blackwell it is 0,
/// unless `x` is NVFP4 codes.
WOOTZ_API int64_t workspace_size(const Context& context, const LinearArgs& args);

/// out = activation(x weight^T + bias) + residual, computed in float32 and rounded once.
///
/// If `x` is [tokens, heads, k], each head has a layer of its own. `out` and `residual` then have that second dimension
/// too, and the weight, its scales and the bias have it first. Nothing can be quantised or normalised then.
WOOTZ_API void linear(Context& context, const LinearArgs& args);

}  // namespace wootz
