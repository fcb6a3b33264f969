#include "gemm/blackwell/grouped.cuh"

namespace wootz::blackwell {

template struct GroupedGemm<Family::sm100, WeightFormat::fp8_block, Form::wide>;

}  // namespace wootz::blackwell
