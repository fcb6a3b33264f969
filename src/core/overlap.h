// Whether views share memory. The exact question is an integer program, so a rare one that does not may be said to.
#pragma once

#include "wootz/tensor.h"

namespace wootz {

bool overlaps_itself(const Tensor& tensor);

/// Slices of the same rows, as queries and keys are, do not, even if the rows lie in padded pages.
bool overlap(const Tensor& a, const Tensor& b);

/// Whether each row of one starts where the other's does, so that an op may work in place.
bool same_rows(const Tensor& a, const Tensor& b);

}  // namespace wootz
