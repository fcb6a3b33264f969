#include "gemm/blackwell/grouped.cuh"

namespace wootz::blackwell {

template struct GroupedGemm<Family::sm120, kNvfp4Rows, Form::wide>;

}  // namespace wootz::blackwell
