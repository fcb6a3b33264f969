#include "gemm/blackwell/gemm.cuh"

namespace wootz::blackwell {

template struct Gemm<Family::sm120, kNvfp4Rows, Form::wide>;

}  // namespace wootz::blackwell
