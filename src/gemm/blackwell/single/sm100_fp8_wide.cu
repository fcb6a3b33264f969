#include "gemm/blackwell/gemm.cuh"

namespace wootz::blackwell {

template struct Gemm<Family::sm100, WeightFormat::fp8, Form::wide>;

}  // namespace wootz::blackwell
