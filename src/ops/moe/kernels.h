#pragma once

#include "core/check.h"
#include "core/table.h"
#include "wootz/moe.h"

namespace wootz {

const Table<MoeArgs>& moe_kernels();

/// The checks of `moe`, but for those of an all-reduce and of the workspace.
void check_op(const Context& context, const MoeArgs& args);

void sm90a_grouped_moe(Context& context, const MoeArgs& args);
void cuda_grouped_moe(Context& context, const MoeArgs& args);
void cpu_moe(Context& context, const MoeArgs& args);

void check_experts(const Check& check, const MoeArgs& args);
bool suits_wgmma(const MoeArgs& args);

/// A call of `moe` with one slot for each of `rows`, which has only the first batch's tensors and no ids.
MoeArgs as_slots(const BatchedMoeArgs& args, int64_t rows);

void sm90a_batched_moe(Context& context, const BatchedMoeArgs& args);
void cuda_batched_moe(Context& context, const BatchedMoeArgs& args);

}  // namespace wootz
