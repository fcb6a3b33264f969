#include "gemm/blackwell/gemm.cuh"

namespace wootz::blackwell {

template struct Gemm<Family::sm120, WeightFormat::fp8_block, Form::sums>;

}  // namespace wootz::blackwell
