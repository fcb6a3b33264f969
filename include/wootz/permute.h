#pragma once

#include "wootz/context.h"

namespace wootz {

struct PermuteColumnsArgs {
  Tensor out;      ///< [tokens, width]
  Tensor x;        ///< [tokens, any]: float32, float16 or bfloat16.
  Tensor columns;  ///< [width], int32 or int64. One outside `x` gives zeros.
};

/// out[:, i] = x[:, columns[i]]
WOOTZ_API void permute_columns(Context& context, const PermuteColumnsArgs& args);

}  // namespace wootz
