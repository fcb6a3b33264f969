#pragma once

#include "wootz/activation.h"
#include "wootz/context.h"

namespace wootz {

enum class WeightFormat : int64_t {
  plain,  ///< A row-major [n, k] tensor that the previous kernel may still be writing.
  dense,  ///< The same, but at rest (see `fence`), so that it is loaded while the previous kernel runs.
  nvfp4,  ///< The uint8 [packed_size] tensor that `pack` wrote. At rest too.
};

/// Describes an [n, k] weight. It does not depend on the values.
struct WeightSpec {
  WeightFormat format = WeightFormat::plain;
  int64_t n = 0;
  int64_t k = 0;
  int64_t gated = 0;  ///< Whether the first n / 2 rows are a gate for the others.
};

/// The bytes of a packed quantised weight. Its layout is private to a build: never store it.
WOOTZ_API int64_t packed_size(const WeightSpec& spec);

struct PackArgs {
  size_t size = sizeof(PackArgs);
  Tensor out;  ///< [packed_size] uint8, aligned to 16 bytes.
  WeightSpec spec;
  Tensor codes;       ///< [n, 8 * groups] uint8, as in `QuantizeNvfp4Args`.
  Tensor scales;      ///< [n, groups] float8_e4m3.
  Tensor row_scales;  ///< [n] float32: each row's global scale, so that fused layers keep their own.
};

/// Rearranges a quantised weight for `linear`, without changing a value. Ends with a `fence`.
WOOTZ_API void pack(Context& context, const PackArgs& args);

struct DequantizeArgs {
  size_t size = sizeof(DequantizeArgs);
  Tensor out;     ///< [n, k] float32.
  Tensor weight;  ///< From `pack`.
  WeightSpec spec;
};

/// The values that `linear` multiplies by.
WOOTZ_API void dequantize(Context& context, const DequantizeArgs& args);

struct LinearArgs {
  size_t size = sizeof(LinearArgs);
  Tensor out;     ///< [tokens, n], or [tokens, n / 2] with an activation. float32, or the dtype of `x`.
  Tensor x;       ///< [tokens, k]: float16 or bfloat16; on the CPU, float32 too.
  Tensor weight;  ///< See `WeightFormat`. Unquantised weights have the dtype of `x`.
  WeightSpec spec;
  Tensor bias;                               ///< Optional [n].
  Tensor residual;                           ///< Optional, shaped as `out`, with the dtype of `x`. May be `out`.
  Activation activation = Activation::none;  ///< Needs a gated weight: activation(gate) * values.
};

/// out = activation(x weight^T + bias) + residual, computed in float32 and rounded once.
WOOTZ_API void linear(Context& context, const LinearArgs& args);

}  // namespace wootz
