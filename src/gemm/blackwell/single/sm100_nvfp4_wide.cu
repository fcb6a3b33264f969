#include "gemm/blackwell/gemm.cuh"

namespace wootz::blackwell {

template struct Gemm<Family::sm100, kNvfp4Rows, Form::wide>;

}  // namespace wootz::blackwell
