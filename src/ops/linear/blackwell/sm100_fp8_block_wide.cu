#include "ops/linear/blackwell/gemm.cuh"

namespace wootz::blackwell {

template struct Product<Family::sm100, WeightFormat::fp8_block, Form::wide>;

}  // namespace wootz::blackwell
