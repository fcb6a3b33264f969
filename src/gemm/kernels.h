// The GEMMs' launchers, for the tables of `linear` and `moe`.
#pragma once

#include "core/table.h"
#include "gemm/problem.h"
#include "wootz/moe.h"

namespace wootz {

/// Their `Kernel::can`.
enum GemmAbility : Abilities {
  kFusesNorm = 1,      ///< It normalises x itself.
  kStoresToPeers = 2,  ///< It sends its results into an all-reduce.
  kTakesCodes = 4,     ///< It multiplies NVFP4 activations as they come.
};

void sm90a_linear(Context& context, const LinearArgs& args);
void sm90a_invariant_linear(Context& context, const LinearArgs& args);
void sm90_linear(Context& context, const LinearArgs& args);
void sm90_invariant_linear(Context& context, const LinearArgs& args);
void cublas_linear(Context& context, const LinearArgs& args);
void cuda_linear(Context& context, const LinearArgs& args);
void cpu_linear(Context& context, const LinearArgs& args);

void cuda_linear_per_head(Context& context, const LinearArgs& args);
void cpu_linear_per_head(Context& context, const LinearArgs& args);

/// The tokens of a wide tile in `cuda_batched_gemm`.
constexpr int wide_batched_tokens(const FormatInfo& format) { return kManyTokens / (format.large_tiles() ? 2 : 1); }

/// On any card. No tile has more than `tile_tokens`, which is kFewTokens or `wide_batched_tokens`.
void cuda_batched_gemm(Context& context, const BatchedGemm& gemm, int tile_tokens);

TileRule sm90a_tile_rule(const WeightSpec& spec, int64_t likely_tokens, const DeviceInfo& device);
void sm90a_grouped_gemm(Context& context, const GroupedGemm& gemm);

/// Each has a row for each slot: the activation's results, and the experts'.
struct DecodeBuffers {
  Tensor hidden, results;
};

void cuda_decode_moe(Context& context, const MoeArgs& args, const DecodeBuffers& buffers);
void cuda_invariant_decode_moe(Context& context, const MoeArgs& args, const DecodeBuffers& buffers);

}  // namespace wootz
