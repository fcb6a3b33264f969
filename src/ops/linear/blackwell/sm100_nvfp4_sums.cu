#include "ops/linear/blackwell/gemm.cuh"

namespace wootz::blackwell {

template struct Product<Family::sm100, kNvfp4Rows, Form::sums>;

}  // namespace wootz::blackwell
