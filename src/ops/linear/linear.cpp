#include <utility>

#include "collective/all_reduce.h"
#include "core/view.h"
#include "epilogue/activation.h"
#include "epilogue/epilogue.h"
#include "formats/formats.h"
#include "gemm/blackwell/gemm.h"
#include "gemm/operands.h"
#include "gemm/problem.h"
#include "gemm/sm90/config.h"
#include "gemm/small_m/config.h"
#include "ops/linear/kernels.h"
#include "wootz/norm.h"

namespace wootz {
namespace {

using blackwell::Family, blackwell::Form;

/// Whether a TMA descriptor can describe the rows of `tensor`, with pairs of rows up to `span` apart.
bool describable(const Tensor& tensor, int64_t span) {
  const int64_t stride = tensor.shape[0] > 1 ? tensor.strides[0] : 1;
  return rows_aligned(16, tensor) && stride > 0 && stride < (int64_t{1} << 39) / span;
}

bool operands_describable(const LinearArgs& args) {
  return args.spec.k > 0 && describable(args.x, 1) &&
         (info_of(args.spec).tiled || describable(args.weight, args.spec.n));
}

bool suits_tma(const LinearArgs& args) {
  const WeightSpec& spec = args.spec;
  return operands_describable(args) && spec.k % info_of(spec).block_k == 0 && (info_of(spec).tiled || spec.n % 2 == 0);
}

bool allows_wgmma(const LinearArgs& args) {
  const WeightSpec& spec = args.spec;
  if (info_of(spec).block_scales) {
    if (!has_one_scale(spec, kWgmmaM)) return false;
    // TMA must be able to bring a K block's scales of x.
    const Tensor& scales = args.x_scales;
    const bool by_token = scales.shape[0] == args.x.shape[0] && (scales.shape[0] == 1 || scales.strides[0] == 1);
    const bool aligned = (reinterpret_cast<uintptr_t>(scales.data) | 4 * scales.strides[1]) % 16 == 0;
    if (scales.shape[1] > 1 && !(by_token && aligned)) return false;
  }
  return operands_describable(args) && x_lines_of(spec) == 1 && std::max(spec.n, spec.k) < kMaxExtent / 2;
}

bool suits_wgmma(const LinearArgs& args) {
  const WeightSpec& spec = args.spec;
  // Up to here the small-M kernel is faster. It starts and ends sooner, which counts for small weights. It upcasts FP8,
  // which costs less than that gains only for a token or two within a layer.
  int64_t few = info_of(spec).small_tiles() && spec.n * spec.k <= (1 << 24) ? kFewTokens + kTileTokens : kFewTokens;
  const bool in_layer = args.normalized || (args.residual && info_of(spec).row_scales);
  if (info_of(spec).promotes()) few = in_layer && suits_tma(args) ? kMostNormalized : 0;
  return args.x.shape[0] > few && allows_wgmma(args);
}

/// A lone row of any length may be aligned, and must not take another kernel than it would among others.
bool always_allows_wgmma(const LinearArgs& args) { return allows_wgmma(args) && row_bytes(args.x) % 16 == 0; }

bool suits_invariant_small_m(const LinearArgs& args) {
  return args.x.shape[0] <= kFewTokens && is_small_m_when_invariant(args.spec) && suits_tma(args) &&
         always_allows_wgmma(args);
}

/// It would round a sum before adding the residual.
template <int64_t kOverTokens, int64_t kOverRows>
bool suits_cublas(const LinearArgs& args) {
  auto apart = [](const Tensor& t) { return t.shape[0] == 1 || t.strides[0] >= t.shape[1]; };
  return args.x.shape[0] > kOverTokens && args.spec.n > kOverRows && !is_quantized(args.spec) &&
         args.activation == Activation::none && !args.residual && args.out.dtype == args.x.dtype && args.spec.k > 0 &&
         args.spec.k % 8 == 0 && args.spec.n % 8 == 0 && rows_aligned(16, args.x, args.weight, args.out, args.bias) &&
         apart(args.x) && apart(args.weight) && apart(args.out);
}

/// Tiles that split K all end together, and gain nothing from sending.
bool sm90a_confirms(const Context& context, const LinearArgs& args, Abilities) {
  return plan_sm90_gemm(args, context.info(), context.settings().variant).main.tma_store;
}

bool sm90_confirms(const Context& context, const LinearArgs& args, Abilities ability) {
  const int64_t tokens = args.x.shape[0];
  return ability != kStoresToPeers ||
         can_send(choose_small_m_config(args.spec, tokens, context.info(), Neighbours::of(args)), tokens);
}

const Table<LinearArgs> kLinearKernels(
    "linear",
    {{"cublas_large_linear", feature::cuda | feature::cublas, WOOTZ_IF_CUDA(cublas_linear),
      [](const LinearArgs& args) { return !args.reduce && suits_cublas<512, 1024>(args); },
      "as cublas_linear, with over 512 tokens and 1,024 rows, and no all-reduce", kVaries},
     {"sm90a_linear", feature::cuda | feature::bulk_copy | feature::wgmma, WOOTZ_IF_SM90A(sm90a_linear), suits_wgmma,
      "aligned rows, and FP8 by FP8 (with a norm or a residual, over 2 tokens) or over 16 tokens (24 for a small 4-bit "
      "weight)",
      kVaries, kStoresToPeers, sm90a_confirms, promising_variants},
     blackwell::row<Family::sm100, Fp8, Form::swapped>("sm100_fp8_swapped_linear"),
     blackwell::row<Family::sm100, Fp8, Form::wide>("sm100_fp8_wide_linear"),
     blackwell::row<Family::sm100, Fp8, Form::sums>("sm100_fp8_sums_linear"),
     blackwell::row<Family::sm100, Fp8Block, Form::swapped>("sm100_fp8_block_swapped_linear"),
     blackwell::row<Family::sm100, Fp8Block, Form::wide>("sm100_fp8_block_wide_linear"),
     blackwell::row<Family::sm100, Fp8Block, Form::sums>("sm100_fp8_block_sums_linear"),
     blackwell::row<Family::sm100, Nvfp4Rows, Form::swapped>("sm100_nvfp4_swapped_linear"),
     blackwell::row<Family::sm100, Nvfp4Rows, Form::wide>("sm100_nvfp4_wide_linear"),
     blackwell::row<Family::sm100, Nvfp4Rows, Form::sums>("sm100_nvfp4_sums_linear"),
     blackwell::row<Family::sm120, Fp8, Form::wide>("sm120_fp8_wide_linear"),
     blackwell::row<Family::sm120, Fp8, Form::sums>("sm120_fp8_sums_linear"),
     blackwell::row<Family::sm120, Fp8Block, Form::wide>("sm120_fp8_block_wide_linear"),
     blackwell::row<Family::sm120, Fp8Block, Form::sums>("sm120_fp8_block_sums_linear"),
     blackwell::row<Family::sm120, Nvfp4Rows, Form::wide>("sm120_nvfp4_wide_linear"),
     blackwell::row<Family::sm120, Nvfp4Rows, Form::sums>("sm120_nvfp4_sums_linear"),
     {"cublas_linear", feature::cuda | feature::cublas, WOOTZ_IF_CUDA(cublas_linear), suits_cublas<kManyTokens, 0>,
      "aligned rows, over 64 tokens, 16-bit weights and results, and no residual or activation", kVaries},
     {"sm90_linear", feature::cuda | feature::bulk_copy, WOOTZ_IF_SM90(sm90_linear), suits_tma,
      "aligned rows, K a multiple of 64 (128 for FP8, 256 with NVFP4 activations), and if row-major an even N", kVaries,
      kFusesNorm | kStoresToPeers, sm90_confirms},
     {"sm90_invariant_linear", feature::cuda | feature::bulk_copy | feature::wgmma,
      WOOTZ_IF_SM90(sm90_invariant_linear), suits_invariant_small_m,
      "as sm90_linear, with up to 16 tokens, and 4-bit weights or under 5,000 rows of 16-bit ones", 0, kFusesNorm},
     {"sm90a_invariant_linear", feature::cuda | feature::bulk_copy | feature::wgmma,
      WOOTZ_IF_SM90A(sm90a_invariant_linear), always_allows_wgmma, "aligned rows, and FP8 only by FP8"},
     {"cuda_linear", feature::cuda, WOOTZ_IF_CUDA(cuda_linear)},
     {"cpu_linear", feature::cpu, cpu_linear}},
    linear_problem);

const Table<LinearArgs> kPerHeadKernels("linear_per_head",
                                        {{"cuda_linear_per_head", feature::cuda, WOOTZ_IF_CUDA(cuda_linear_per_head)},
                                         {"cpu_linear_per_head", feature::cpu, cpu_linear_per_head}});

DType dtype_of_layer(const Check& check, const LinearArgs& args) {
  if (size_of(args.x.dtype) != 1) return args.x.dtype;
  for (const Tensor* tensor : {&args.bias, &args.residual, &args.out}) {
    if (check.matrix_dtypes().contains(tensor->dtype)) return tensor->dtype;
  }
  return DType::bfloat16;
}

/// Gives the width of the result.
int64_t check_layer(const Check& check, const LinearArgs& args) {
  check_spec(check, args.spec);
  if (args.activation == Activation::none) return args.spec.n;
  check.that(is_fusable(args.activation), "activation is ", static_cast<int64_t>(args.activation),
             ", expected none, silu, gelu or gelu_tanh");
  check.that(args.spec.gated, "an activation was given, but the weight was not packed as gated");
  return args.spec.n / 2;
}

/// Gives what is multiplied.
const Tensor& check_norm(const Check& check, const LinearArgs& args) {
  if (!args.normalized) {
    check.that(!args.norm_weight, "norm_weight is given, expected it only with normalized");
    return args.x;
  }
  const bool codes = args.spec.activations == Precision::fp8;
  check.that(args.spec.activations != Precision::nvfp4,
             "the activations are NVFP4, expected floats or FP8 to normalise");
  check.tensor("x", args.x, check.matrix_dtypes(), {kAny, args.spec.k});
  check.tensor("normalized", args.normalized, codes ? DType::float8_e4m3 : args.x.dtype,
               {args.x.shape[0], args.spec.k});
  if (codes) check.tensor("x_scales", args.x_scales, DType::float32, {1, 1});
  check.optional("norm_weight", args.norm_weight, args.x.dtype, {args.spec.k});
  check.norm(args.eps, args.norm_offset, bool(args.norm_weight));
  return args.normalized;
}

void check_gemm(const Check& check, const LinearArgs& args) {
  const WeightSpec& spec = args.spec;
  const int64_t tokens = args.x.shape[0], width = check_layer(check, args);
  const Check of_normalized = check.afresh();  // Or that would be seen as `x` too.
  check_x(args.normalized ? of_normalized : check, check_norm(check, args), args.x_scales, spec, args.x_group_scales,
          args.x_swizzled != 0);
  const DType dtype = dtype_of_layer(check, args);
  check_weight(check, args.weight, args.weight_scales, spec, dtype);
  check.tensor("out", args.out, args.out_scale ? DType::float8_e4m3 : DTypes(dtype) | DType::float32, {tokens, width});
  check.optional("out_scale", args.out_scale, DType::float32, {1, 1});
  check.optional("bias", args.bias, dtype, {spec.n});
  check.optional("residual", args.residual, dtype, {tokens, width});
  check.writes("out", {"residual"}), check.writes("normalized");
  if (args.workspace) check.workspace(args.workspace, 1);
}

void dequantize_if_needed(Context& context, const Check& check, LinearArgs& args) {
  const DType dtype = dtype_of_layer(check, args);
  check.workspace(args.workspace, dequantized_size(args, args.spec.k, dtype));
  if (!kLinearKernels.can(context, args, kTakesCodes)) dequantize_x(context, args, args.spec.k, dtype);
}

/// Whether the kernel that will run is to normalise x itself. Long GEMMs of large tiles hide a launch behind
/// their loads.
bool fuses_norm(const Context& context, const LinearArgs& args) {
  const DeviceInfo& device = context.info();
  const bool pays = info_of(args.spec).small_tiles() || warp_tiles_of(args.spec) <= device.sms;
  if (!pays || args.x_scales || !can_normalize(args.spec, args.x.shape[0]) || args.out.elements() == 0) return false;
  if (!rows_aligned(16, args.normalized, args.norm_weight)) return false;
  return kLinearKernels.can(context, args, kFusesNorm);
}

bool sends_to_peers(const Context& context, const LinearArgs& args) {
  return form_of_results(args) == PairsBecome::words && !args.residual &&
         kLinearKernels.can(context, args, kStoresToPeers);
}

void linear_per_head(Context& context, const Check& check, LinearArgs& args) {
  const WeightSpec& spec = args.spec;
  const int64_t width = check_layer(check, args);
  check.that(spec.activations == Precision::unquantized && !args.x_scales,
             "the activations are quantised, expected 16 bits for a weight per head");
  check.that(!args.out_scale && !args.normalized && !args.reduce,
             "out_scale, normalized or reduce is given, expected none for a weight per head");
  check.tensor("x", args.x, check.matrix_dtypes(), {kAny, kAny, spec.k});
  const int64_t tokens = args.x.shape[0], heads = args.x.shape[1];
  check.that(tokens * heads <= kMaxExtent, "x has ", tokens * heads, " rows, expected at most 2^30");
  const DType dtype = args.x.dtype;
  check_stack(check, args.weight, args.weight_scales, spec, dtype, heads);
  check.tensor("out", args.out, DTypes(dtype) | DType::float32, {tokens, heads, width});
  check.optional("bias", args.bias, dtype, {heads, spec.n});
  check.optional("residual", args.residual, dtype, {tokens, heads, width});
  check.writes("out", {"residual"});
  open_weight(args.weight, args.weight_scales, args.spec);
  if (args.out.elements()) kPerHeadKernels.run(context, args);
}

}  // namespace

const Table<LinearArgs>& linear_kernels() { return kLinearKernels; }

void check_op(const Context& context, const LinearArgs& args) { check_gemm(Check("linear", context.device()), args); }

int64_t workspace_size(const Context& context, const LinearArgs& given) {
  // Most calls end here, and cost the host nothing.
  if (!has_codes(given) && !(blackwell::kAnyIsBuilt && blackwell::has_gemms(context.info()))) return 0;
  auto args = given;
  if (args.x.dims == 3) return 0;
  const Check check("linear", context.device());
  check_gemm(check, args);
  open_weight(args.weight, args.weight_scales, args.spec);
  if (args.normalized) args.x = args.normalized;
  return std::max(dequantized_size(args, args.spec.k, dtype_of_layer(check, args)),
                  blackwell::sums_size(args, context.info()));
}

void linear(Context& context, const LinearArgs& given) {
  auto args = given;
  const Check check("linear", context.device());
  if (args.x.dims == 3) return linear_per_head(context, check, args);
  check_gemm(check, args);
  const auto reduce = checked_reduce(check, args.reduce, args.out);
  open_weight(args.weight, args.weight_scales, args.spec);
  if (has_codes(args) && args.out.elements()) dequantize_if_needed(context, check, args);
  if (args.normalized && !fuses_norm(context, args)) {
    const Quantizer quantizer{.format = args.x_scales ? Quantization::fp8_static : Quantization::none,
                              .scale = args.x_scales};
    rms_norm(context, {.out = args.normalized,
                       .x = args.x,
                       .weight = args.norm_weight,
                       .eps = args.eps,
                       .quantizer = quantizer,
                       .offset = args.norm_offset});
    args.x = args.normalized;
  }
  args.reduce = reduce && takes_peer_stores(*reduce) && sends_to_peers(context, args) ? &*reduce : nullptr;
  if (args.out.elements()) kLinearKernels.run(context, args);
  if (reduce) finish_reduce(context, *reduce, /*sent=*/args.reduce);
}

}  // namespace wootz
