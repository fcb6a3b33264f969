#pragma once

#include "wootz/context.h"

namespace wootz {

/// A value is its code times its scale. Codes round to nearest, ties to even, and saturate.
enum class Quantization : int64_t {
  none,
  fp8_static,  ///< Codes are x * (1 / scale), with the scales given.
  fp8_token,   ///< A scale for each row: max|x| / 448, and at least 1 / (448 * 512).
  fp8_group,   ///< A scale for each group of a row's columns: max|x| / 448, where the maximum is at least 1e-10.
  nvfp4,       ///< E2M1 codes, an E4M3 scale for each 16, and a given float32 scale for all.
};

/// How an op quantises its [tokens, width] result, after rounding it to the dtype of its input.
///
/// The op's `out` then takes the codes: float8_e4m3 [tokens, width], or for NVFP4 uint8 [tokens, 8 * ceil(width / 16)]
/// with the even column in the low half of a byte.
struct Quantizer {
  Quantization format = Quantization::none;
  /// Out, unless static: [tokens, groups] with any strides. float32, or for NVFP4 float8_e4m3.
  Tensor scales;
  /// In, float32 with any strides. Static: one for each group. NVFP4: [1, 1], where max|x| / (6 * 448) uses the whole
  /// range. For the others it is optional: [1, 1], a limit on the maximum.
  Tensor scale;
  int64_t group_rows = 0;     ///< Static: the rows that share a scale; 0 is all.
  int64_t group_columns = 0;  ///< Static: likewise. `fp8_group`: 32, 64 or 128.
  int64_t power_of_two = 0;   ///< Round FP8 scales up to powers of two.
  /// NVFP4 scales as Blackwell's tensor cores take them: dense, padded with zeros to multiples of [128, 4], in tiles.
  int64_t swizzled = 0;
};

struct QuantizeArgs {
  Tensor out;
  Tensor x;  ///< [tokens, width]: float32, float16 or bfloat16.
  Quantizer quantizer;
};

WOOTZ_API void quantize(Context& context, const QuantizeArgs& args);

struct TensorScaleArgs {
  Tensor out;          ///< [1, 1] float32.
  Tensor x;            ///< [tokens, width]: float32, float16 or bfloat16.
  double range = 448;  ///< The format's largest value: 448 for FP8, 6 * 448 for NVFP4.
};

/// out = max(max|x|, 1e-10) / range, leaving NaN out.
WOOTZ_API void tensor_scale(Context& context, const TensorScaleArgs& args);

struct WidenNvfp4Args {
  Tensor out;     ///< [tokens, width]: float32, float16 or bfloat16.
  Tensor codes;   ///< As `quantize` wrote them.
  Tensor scales;  ///< Likewise.
  int64_t swizzled = 0;
};

/// out = code * group scale, which is exact in every dtype. The scale for all is left to `LinearArgs::x_scales`.
WOOTZ_API void widen_nvfp4(Context& context, const WidenNvfp4Args& args);

}  // namespace wootz
