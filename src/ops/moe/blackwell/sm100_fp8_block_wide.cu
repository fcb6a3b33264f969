#include "ops/moe/blackwell/gemm.cuh"

namespace wootz::blackwell {

template struct GroupedProduct<Family::sm100, WeightFormat::fp8_block, Form::wide>;

}  // namespace wootz::blackwell
