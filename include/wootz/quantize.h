#pragma once

#include "wootz/context.h"

namespace wootz {

struct QuantizeNvfp4Args {
  size_t size = sizeof(QuantizeNvfp4Args);
  Tensor codes;   ///< Out: [rows, 8 * groups] uint8, two E2M1 codes a byte, the even column in the low half.
  Tensor scales;  ///< Out: [rows, groups] float8_e4m3, where groups = ceil(columns / 16).
  Tensor x;       ///< [rows, columns]: float32, float16 or bfloat16.
  Tensor scale;   ///< [1] float32. max|x| / (6 * 448) uses the whole range.
};

/// Rounds each 16 values of a row to the nearest `code * group scale * scale`, in the layout of ModelOpt's checkpoints.
WOOTZ_API void quantize_nvfp4(Context& context, const QuantizeNvfp4Args& args);

}  // namespace wootz
