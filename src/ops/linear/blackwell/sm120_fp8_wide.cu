#include "ops/linear/blackwell/gemm.cuh"

namespace wootz::blackwell {

template struct Product<Family::sm120, WeightFormat::fp8, Form::wide>;

}  // namespace wootz::blackwell
