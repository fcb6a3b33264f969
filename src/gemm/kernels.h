#pragma once

#include "core/table.h"
#include "wootz/linear.h"

namespace wootz {

/// For tests of the choice among them.
const Table<LinearArgs>& linear_kernels();

std::string linear_problem(const LinearArgs& args);

void sm90a_linear(Context& context, const LinearArgs& args);
void sm90a_invariant_linear(Context& context, const LinearArgs& args);
void cublas_linear(Context& context, const LinearArgs& args);

void sm90_linear(Context& context, const LinearArgs& args);
void sm90_invariant_linear(Context& context, const LinearArgs& args);
void cuda_linear(Context& context, const LinearArgs& args);
void cpu_linear(Context& context, const LinearArgs& args);

void cuda_linear_per_head(Context& context, const LinearArgs& args);
void cpu_linear_per_head(Context& context, const LinearArgs& args);

void cuda_pack(Context& context, const PackArgs& args);
void cpu_pack(Context& context, const PackArgs& args);

void cuda_dequantize(Context& context, const DequantizeArgs& args);
void cpu_dequantize(Context& context, const DequantizeArgs& args);

}  // namespace wootz
