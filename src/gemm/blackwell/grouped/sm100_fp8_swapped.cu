#include "gemm/blackwell/grouped.cuh"

namespace wootz::blackwell {

template struct GroupedGemm<Family::sm100, WeightFormat::fp8, Form::swapped>;

}  // namespace wootz::blackwell
