#include "core/check.h"
#include "core/view.h"
#include "ops/activation/functions.h"
#include "ops/linear/kernels.h"
#include "ops/linear/streaming/tiling.h"
#include "ops/linear/tiled/shapes.h"

namespace wootz {
namespace {

/// Tokens, rows and columns are counted in 32 bits. Offsets are not.
constexpr int64_t kMaxExtent = int64_t{1} << 30;

/// Whether a tensor map can describe the rows of `tensor`, with pairs of rows up to `span` apart.
bool mappable(const Tensor& tensor, int64_t span) {
  const int64_t stride = tensor.shape[0] > 1 ? tensor.strides[0] : 1;
  return rows_aligned(16, tensor) && stride > 0 && stride < (int64_t{1} << 39) / span;
}

bool operands_mappable(const LinearArgs& args) {
  return args.spec.k > 0 && mappable(args.x, 1) &&
         (args.spec.format == WeightFormat::nvfp4 || mappable(args.weight, args.spec.n));
}

bool suits_copy_engine(const LinearArgs& args) {
  const WeightSpec& spec = args.spec;
  return operands_mappable(args) && spec.k % (is_fp8(spec) ? kFp8ChunkColumns : kChunkColumns) == 0 &&
         (spec.format == WeightFormat::nvfp4 || spec.n % 2 == 0);
}

bool suits_wgmma(const LinearArgs& args) {
  const WeightSpec& spec = args.spec;
  // Up to here the streaming kernel is faster. It would widen FP8, and it divides few rows more evenly among the SMs.
  const int64_t few = spec.format != WeightFormat::nvfp4 ? kFewTokens : (spec.n < 5000 ? 48 : kSomeTokens);
  if (!is_fp8(spec) && args.x.shape[0] <= few) return false;
  if (spec.format == WeightFormat::fp8_block) {
    if (!has_one_scale(spec, kSlabRows)) return false;
    // The copy engine must be able to bring a chunk's scales of x.
    const Tensor& scales = args.x_scales;
    const bool by_token = scales.shape[0] == args.x.shape[0] && (scales.shape[0] == 1 || scales.strides[0] == 1);
    const bool aligned = (reinterpret_cast<uintptr_t>(scales.data) | 4 * scales.strides[1]) % 16 == 0;
    if (scales.shape[1] > 1 && !(by_token && aligned)) return false;
  }
  return operands_mappable(args) && x_lines_of(spec) == 1 && std::max(spec.n, spec.k) < kMaxExtent / 2;
}

/// It would round a sum before adding the residual.
template <int64_t kOverTokens, int64_t kOverRows>
bool suits_cublas(const LinearArgs& args) {
  auto apart = [](const Tensor& t) { return t.shape[0] == 1 || t.strides[0] >= t.shape[1]; };
  return args.x.shape[0] > kOverTokens && args.spec.n > kOverRows && args.spec.format <= WeightFormat::dense &&
         args.activation == Activation::none && !args.residual && args.out.dtype == args.x.dtype && args.spec.k > 0 &&
         args.spec.k % 8 == 0 && args.spec.n % 8 == 0 && rows_aligned(16, args.x, args.weight, args.out, args.bias) &&
         apart(args.x) && apart(args.weight) && apart(args.out);
}

const Table<LinearArgs> kLinearKernels(
    "linear",
    {{"cublas_large_linear", feature::cuda | feature::cublas, WOOTZ_IF_CUDA(cublas_linear), suits_cublas<512, 1024>,
      "as cublas_linear, with over 512 tokens and 1,024 rows"},
     {"sm90a_linear", feature::cuda | feature::bulk_copy | feature::wgmma, WOOTZ_IF_SM90A(sm90a_linear), suits_wgmma,
      "aligned rows, and FP8 by FP8, over 16 tokens of 16-bit weights, or over 32 to 48 of NVFP4"},
     {"cublas_linear", feature::cuda | feature::cublas, WOOTZ_IF_CUDA(cublas_linear), suits_cublas<kManyTokens, 0>,
      "aligned rows, over 64 tokens, 16-bit weights and results, and no residual or activation"},
     {"sm90_linear", feature::cuda | feature::bulk_copy, WOOTZ_IF_SM90(sm90_linear), suits_copy_engine,
      "aligned rows, K a multiple of 64 (128 for FP8), and unless NVFP4 an even N"},
     {"cuda_linear", feature::cuda, WOOTZ_IF_CUDA(cuda_linear)},
     {"cpu_linear", feature::cpu, cpu_linear}});

const Table<PackArgs> kPackKernels("pack", {{"cuda_pack", feature::cuda, WOOTZ_IF_CUDA(cuda_pack)},
                                            {"cpu_pack", feature::cpu, cpu_pack}});

const Table<DequantizeArgs> kDequantizeKernels("dequantize",
                                               {{"cuda_dequantize", feature::cuda, WOOTZ_IF_CUDA(cuda_dequantize)},
                                                {"cpu_dequantize", feature::cpu, cpu_dequantize}});

void check_spec(const Check& check, const WeightSpec& spec) {
  check.that(spec.n >= 0 && spec.k >= 0 && spec.n <= kMaxExtent && spec.k <= kMaxExtent, "the weight is [", spec.n,
             ", ", spec.k, "], expected extents from 0 to 2^30");
  check.that(!spec.gated || spec.n % 2 == 0, "the gated weight has ", spec.n, " rows, expected an even number");
}

void check_packed(const Check& check, const char* name, const Tensor& packed, const WeightSpec& spec) {
  check.that(spec.format == WeightFormat::nvfp4, "the weight's format is ", static_cast<int64_t>(spec.format),
             ", expected nvfp4 (", static_cast<int64_t>(WeightFormat::nvfp4), ")");
  check.tensor(name, packed, DType::uint8, {packed_size(spec)});
  check.aligned(name, packed);
}

void check_quantized(const Check& check, const Tensor& weight, const Tensor& scales, const WeightSpec& spec) {
  if (!is_fp8(spec)) return check_packed(check, "weight", weight, spec);
  check.tensor("weight", weight, DTypes(DType::float8_e4m3) | DType::uint8, {spec.n, spec.k});
  if (spec.format == WeightFormat::fp8) return check.tensor("weight_scales", scales, DType::float32, {spec.n});
  check.that(spec.block_rows > 0 && std::has_single_bit(static_cast<uint64_t>(spec.block_rows)), "block_rows is ",
             spec.block_rows, ", expected a power of two");
  check.tensor("weight_scales", scales, DType::float32, {ceil_div(spec.n, spec.block_rows), chunks_of(spec)});
}

/// Gives the layer's dtype.
DType check_x(const Check& check, const LinearArgs& args) {
  const WeightSpec& spec = args.spec;
  const bool fp8 = spec.activations == Precision::fp8, nvfp4 = spec.activations == Precision::nvfp4;
  check.that(spec.activations == Precision::unquantized || (fp8 && is_fp8(spec)) ||
                 (nvfp4 && spec.format == WeightFormat::nvfp4),
             "the activations' precision is ", static_cast<int64_t>(spec.activations),
             ", expected 0 or the weight's own");
  check.tensor("x", args.x, fp8 ? DType::float8_e4m3 : check.matrix_dtypes(), {kAny, spec.k});
  const int64_t tokens = args.x.shape[0];
  check.that(tokens <= kMaxExtent, "x has ", tokens, " rows, expected at most 2^30");
  if (fp8 || nvfp4) {
    const Tensor& scales = args.x_scales;
    const int64_t groups = spec.format == WeightFormat::fp8_block && scales.shape[1] != 1 ? chunks_of(spec) : 1;
    check.tensor("x_scales", scales, DType::float32, {scales.shape[0] == 1 ? 1 : tokens, groups}, kAnyStrides);
  } else {
    check.that(!args.x_scales, "x_scales is given, expected none for a weight with 16-bit activations");
  }
  if (!fp8) return args.x.dtype;
  for (const Tensor* tensor : {&args.bias, &args.residual, &args.out}) {
    if (check.matrix_dtypes().contains(tensor->dtype)) return tensor->dtype;
  }
  return DType::bfloat16;
}

}  // namespace

int64_t packed_size(const WeightSpec& spec) {
  const Check check("packed_size", Device::cpu());
  check_spec(check, spec);
  check.that(spec.format == WeightFormat::nvfp4, "16-bit and FP8 weights are used as they are");
  return nvfp4::row_scales_offset(spec) + strips_of(spec) * 2 * kStripPairs * static_cast<int64_t>(sizeof(float));
}

void pack(Context& context, const PackArgs& given) {
  const auto args = upgrade(given);
  const Check check("pack", context.device());
  const int64_t n = args.spec.n, groups = ceil_div(args.spec.k, kNvfp4Group);
  check_spec(check, args.spec);
  check_packed(check, "out", args.out, args.spec);
  check.tensor("codes", args.codes, DType::uint8, {n, groups * kNvfp4Group / 2});
  check.tensor("scales", args.scales, DType::float8_e4m3, {n, groups});
  check.tensor("row_scales", args.row_scales, DType::float32, {n});
  kPackKernels.run(context, args);
  fence(context);
}

void dequantize(Context& context, const DequantizeArgs& given) {
  const auto args = upgrade(given);
  const Check check("dequantize", context.device());
  check_spec(check, args.spec);
  check_quantized(check, args.weight, args.weight_scales, args.spec);
  check.tensor("out", args.out, DType::float32, {args.spec.n, args.spec.k});
  kDequantizeKernels.run(context, args);
}

void linear(Context& context, const LinearArgs& given) {
  const auto args = upgrade(given);
  const Check check("linear", context.device());
  const WeightSpec& spec = args.spec;
  check_spec(check, spec);
  const DType dtype = check_x(check, args);
  if (spec.format == WeightFormat::plain || spec.format == WeightFormat::dense) {
    check.tensor("weight", args.weight, dtype, {spec.n, spec.k});
  } else {
    check_quantized(check, args.weight, args.weight_scales, spec);
  }
  const bool activate = args.activation != Activation::none;
  check.that(!activate || is_fusable(args.activation), "activation is ", static_cast<int64_t>(args.activation),
             ", expected none, silu, gelu or gelu_tanh");
  check.that(!activate || spec.gated, "an activation was given, but the weight was not packed as gated");
  const int64_t tokens = args.x.shape[0], width = activate ? spec.n / 2 : spec.n;
  check.tensor("out", args.out, DTypes(dtype) | DType::float32, {tokens, width});
  check.optional("bias", args.bias, dtype, {spec.n});
  check.optional("residual", args.residual, dtype, {tokens, width});
  check.apart("out", args.out, "x", args.x);
  if (tokens && width) kLinearKernels.run(context, args);
}

}  // namespace wootz
