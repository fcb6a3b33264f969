#include "ops/linear/blackwell/gemm.cuh"

namespace wootz::blackwell {

template struct Product<Family::sm120, WeightFormat::fp8_block, Form::wide>;

}  // namespace wootz::blackwell
