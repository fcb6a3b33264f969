#include "ops/moe/blackwell/gemm.cuh"

namespace wootz::blackwell {

template struct GroupedProduct<Family::sm120, kNvfp4Rows, Form::wide>;

}  // namespace wootz::blackwell
