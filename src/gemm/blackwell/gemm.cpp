#include "gemm/blackwell/gemm.h"

#include <algorithm>

#include "core/view.h"
#include "gemm/operands.h"

namespace wootz::blackwell {
namespace {

/// Up to here the small-M kernel reads a weight once, and is kept. On sm_100 it has no FP8 tensor cores to use, and
/// nowhere does it use those for NVFP4.
constexpr int64_t kSmallMTokens = 64;
int64_t small_m_tokens(Family family, const FormatInfo& format) {
  return family == Family::sm100 ? 16 : (format.bits < 8 ? 32 : kSmallMTokens);
}

constexpr int64_t kMostSwappedTokens = 128;

/// Slices are whole tiles, and large enough for the last round of a launch to matter little.
constexpr int64_t kSliceStep = 256, kSliceBytes = 128 << 20;

/// Tiles are counted in the grid's second dimension, which ends at 65,535.
constexpr int64_t kMostExtent = 1 << 22;

bool scales_suit(Family family, const LinearArgs& args) {
  const WeightSpec& spec = args.spec;
  const Tensor& scales = args.x_scales;
  if (info_of(spec).has_group_scales()) {
    const bool tiled = args.x_swizzled && reinterpret_cast<uintptr_t>(args.x_group_scales.data) % 16 == 0;
    if (!tiled || !counts_group_scales(std::max(args.x.shape[0], spec.n), spec.k)) return false;
  }
  if (!info_of(spec).block_scales) return scales.shape[0] == 1 || scales.strides[0] == 1;
  const bool whole = spec.k % kFp8BlockK == 0 && (family == Family::sm100 || spec.n % 128 == 0);
  const bool by_token = scales.shape[0] == args.x.shape[0] && scales.shape[1] > 1 && scales.strides[0] == 1;
  const bool aligned = (reinterpret_cast<uintptr_t>(scales.data) | 4 * scales.strides[1]) % 16 == 0;
  auto counted_in_32_bits = [](const Tensor& t, int d) {
    return t.strides[d] >= 0 && t.strides[d] < (1LL << 31) / t.shape[d];
  };
  return spec.block_rows == 128 && whole && by_token && aligned && counted_in_32_bits(scales, 1) &&
         counted_in_32_bits(args.weight_scales, 0);
}

bool operands_suit(Family family, const LinearArgs& args) {
  const WeightSpec& spec = args.spec;
  const bool narrow = spec.activations == Precision::fp8 || (has_codes(args) && spec.k % 32 == 0);
  return narrow && spec.k > 0 && spec.n > 0 && spec.n % 8 == 0 && std::max(spec.n, args.x.shape[0]) <= kMostExtent &&
         is_describable(args.x) && is_describable(args.weight) && scales_suit(family, args);
}

bool results_suit(const LinearArgs& args) {
  return args.out.dtype == DType::bfloat16 && args.activation == Activation::none && is_describable(args.out) &&
         is_describable(args.residual);
}

bool needs_sums(Family family, const LinearArgs& args) {
  return args.x.shape[0] > kSmallMTokens && !results_suit(args) && operands_suit(family, args);
}

int64_t slice_tokens(const LinearArgs& args) {
  const int64_t most = std::max<int64_t>(kSliceBytes / (4 * args.spec.n) / kSliceStep, 1) * kSliceStep;
  return std::min(args.x.shape[0], most);
}

int64_t slice_bytes(const LinearArgs& args) { return 4 * slice_tokens(args) * args.spec.n; }

/// Those of a matrix that has a row for each token. Any other stays whole.
Tensor some_tokens(Tensor matrix, int64_t first, int64_t count) {
  if (!matrix || matrix.shape[0] == 1) return matrix;
  matrix.data = select(matrix, 0, first).data, matrix.shape[0] = count;
  return matrix;
}

}  // namespace

bool is_describable(const Tensor& matrix) {
  const bool apart = matrix.shape[0] == 1 || (matrix.strides[0] >= matrix.shape[1] && matrix.strides[0] < 1LL << 36);
  return !matrix || (apart && rows_aligned(16, matrix) && row_bytes(matrix) % 16 == 0);
}

bool suits(Family family, const FormatInfo& format, Form form, const LinearArgs& args) {
  if (&info_of(args.spec) != &format) return false;
  if (form == Form::sums)
    return needs_sums(family, args) && args.workspace && args.workspace.shape[0] >= slice_bytes(args);
  const int64_t tokens = args.x.shape[0];
  if (tokens <= small_m_tokens(family, format)) return false;
  return (form == Form::wide || tokens <= kMostSwappedTokens) && results_suit(args) && operands_suit(family, args);
}

std::string takes(Family family, const FormatInfo& format, Form form) {
  const std::string operands = format.has_group_scales() ? "aligned NVFP4 by NVFP4 with swizzled scales, "
                               : format.block_scales     ? "aligned FP8 by FP8 in whole blocks, "
                                                         : "aligned FP8 by FP8 with a scale for each row, ";
  if (form == Form::sums) return operands + "over 64 tokens, other results than the last kernel's, and a workspace";
  const std::string tokens = form == Form::swapped ? "17 to 128" : concat("over ", small_m_tokens(family, format));
  return operands + tokens + " tokens, bfloat16 results and no activation";
}

int64_t sums_size(const LinearArgs& args, const DeviceInfo& device) {
  return has_gemms(device) && needs_sums(family_of(device), args) ? slice_bytes(args) : 0;
}

void through_sums(Context& context, const LinearArgs& args, Launcher multiply, Finisher finish) {
  const int64_t tokens = args.x.shape[0], step = slice_tokens(args);
  for (int64_t first = 0; first < tokens; first += step) {
    const int64_t count = std::min(step, tokens - first);
    LinearArgs slice = args;
    for (Tensor* matrix : {&slice.out, &slice.x, &slice.x_scales, &slice.x_group_scales, &slice.residual})
      *matrix = some_tokens(*matrix, first, count);
    LinearArgs bare = slice;
    bare.out = Tensor::dense(args.workspace.data, DType::float32, args.workspace.device, {count, args.spec.n});
    multiply(context, bare);
    finish(context, slice, bare.out);
  }
}

}  // namespace wootz::blackwell
