#pragma once

#include "core/table.h"
#include "wootz/moe.h"

namespace wootz {

const Table<MoeArgs>& moe_kernels();

void sm90a_grouped_moe(Context& context, const MoeArgs& args);
void cuda_grouped_moe(Context& context, const MoeArgs& args);
void cpu_moe(Context& context, const MoeArgs& args);

}  // namespace wootz
