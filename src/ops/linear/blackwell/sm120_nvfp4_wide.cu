#include "ops/linear/blackwell/gemm.cuh"

namespace wootz::blackwell {

template struct Product<Family::sm120, kNvfp4Rows, Form::wide>;

}  // namespace wootz::blackwell
