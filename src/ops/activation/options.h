#pragma once

#include "core/check.h"
#include "wootz/activation.h"

namespace wootz {

/// Refuses an `alpha` or a `limit` that the activation would ignore.
template <class Args>
void check_activation_options(const Check& check, const Args& args) {
  const bool swiglu = args.activation == Activation::swigluoai;
  check.that(swiglu || args.alpha == Args{}.alpha, "alpha is ", args.alpha, ", expected it only with swigluoai");
  check.that(swiglu || args.activation == Activation::fatrelu || args.limit == 0, "limit is ", args.limit,
             ", expected it only with swigluoai or fatrelu");
}

}  // namespace wootz
