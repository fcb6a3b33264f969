#pragma once

#include "attention/problem.h"

namespace wootz {

void check_op(const Context& context, const AttentionArgs& args);

/// Nothing is checked.
Attention attention_of(const AttentionArgs& args);

}  // namespace wootz
