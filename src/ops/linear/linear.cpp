#include "core/check.h"
#include "core/view.h"
#include "ops/linear/kernels.h"
#include "ops/linear/nvfp4_layout.h"

namespace wootz {
namespace {

/// Tokens, rows and columns are counted in 32 bits. Offsets are not.
constexpr int64_t kMaxExtent = int64_t{1} << 30;

/// Whether a tensor map can describe the rows of `tensor`, with pairs of rows up to `span` apart.
bool mappable(const Tensor& tensor, int64_t span) {
  const int64_t stride = tensor.shape[0] > 1 ? tensor.strides[0] : 1;
  return rows_aligned(16, tensor) && stride > 0 && stride < (int64_t{1} << 39) / span;
}

bool suits_copy_engine(const LinearArgs& args) {
  const WeightSpec& spec = args.spec;
  return spec.k > 0 && spec.k % kChunkColumns == 0 && mappable(args.x, 1) &&
         (spec.format == WeightFormat::nvfp4 || (spec.n % 2 == 0 && mappable(args.weight, spec.n)));
}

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

}  // namespace

const Table<LinearArgs> kLinearKernels(
    "linear", {{"sm90_linear", feature::cuda | feature::bulk_copy, WOOTZ_IF_SM90(sm90_linear), suits_copy_engine,
                "K a multiple of 64, rows aligned to 16 bytes, and for 16-bit weights an even N"},
               {"cuda_linear", feature::cuda, WOOTZ_IF_CUDA(cuda_linear)},
               {"cpu_linear", feature::cpu, cpu_linear}});

int64_t packed_size(const WeightSpec& spec) {
  const Check check("packed_size", Device::cpu());
  check_spec(check, spec);
  check.that(spec.format == WeightFormat::nvfp4, "16-bit weights are used as they are");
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
  check_packed(check, "weight", args.weight, args.spec);
  check.tensor("out", args.out, DType::float32, {args.spec.n, args.spec.k});
  kDequantizeKernels.run(context, args);
}

void linear(Context& context, const LinearArgs& given) {
  const auto args = upgrade(given);
  const Check check("linear", context.device());
  const WeightSpec& spec = args.spec;
  check_spec(check, spec);
  check.tensor("x", args.x, check.matrix_dtypes(), {kAny, spec.k});
  const DType dtype = args.x.dtype;
  if (spec.format == WeightFormat::plain || spec.format == WeightFormat::dense) {
    check.tensor("weight", args.weight, dtype, {spec.n, spec.k});
  } else {
    check_packed(check, "weight", args.weight, spec);
  }
  const bool activate = args.activation != Activation::none;
  check.that(!activate || args.activation == Activation::silu, "activation is ", static_cast<int64_t>(args.activation),
             ", expected none or silu");
  check.that(!activate || spec.gated, "an activation was given, but the weight was not packed as gated");
  const int64_t tokens = args.x.shape[0], width = activate ? spec.n / 2 : spec.n;
  check.that(tokens <= kMaxExtent, "x has ", tokens, " rows, expected at most 2^30");
  check.tensor("out", args.out, DTypes(dtype) | DType::float32, {tokens, width});
  check.optional("bias", args.bias, dtype, {spec.n});
  check.optional("residual", args.residual, dtype, {tokens, width});
  check.apart("out", args.out, "x", args.x);
  if (tokens && width) kLinearKernels.run(context, args);
}

}  // namespace wootz
