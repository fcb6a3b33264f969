#include "gemm/blackwell/grouped.cuh"

namespace wootz::blackwell {

template struct GroupedGemm<Family::sm100, kNvfp4Rows, Form::swapped>;

}  // namespace wootz::blackwell
