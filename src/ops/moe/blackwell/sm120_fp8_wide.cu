#include "ops/moe/blackwell/gemm.cuh"

namespace wootz::blackwell {

template struct GroupedProduct<Family::sm120, WeightFormat::fp8_block, Form::wide>;

}  // namespace wootz::blackwell
