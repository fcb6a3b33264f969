#include "ops/moe/blackwell/gemm.cuh"

namespace wootz::blackwell {

template struct GroupedProduct<Family::sm100, kNvfp4Rows, Form::swapped>;

}  // namespace wootz::blackwell
