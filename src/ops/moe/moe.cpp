#include "collective/all_reduce.h"
#include "epilogue/activation.h"
#include "formats/formats.h"
#include "gemm/decode_moe/config.h"
#include "gemm/operands.h"
#include "gemm/routing.h"
#include "ops/moe/blackwell.h"
#include "ops/moe/grouped.h"
#include "ops/moe/kernels.h"

namespace wootz {
namespace {

using blackwell::Family, blackwell::Form;

/// Where the decode kernels can give the bits of those on `wgmma`.
bool matches_wgmma(const MoeArgs& args) {
  return !info_of(args.down.spec).promotes() && suits_decode(args) && suits_wgmma(args);
}

/// The decode kernels dequantise more slowly than the grouped ones. With large experts that costs more than a sort.
bool suits_large(const MoeArgs& args) {
  const WeightSpec& spec = args.down.spec;
  return info_of(spec).small_tiles() && args.x.shape[0] >= kTileTokens && 3 * spec.n * spec.k > (1 << 24) &&
         suits_wgmma(args);
}

template <auto kKernel>
void with_buffers(Context& context, const MoeArgs& args) {
  kKernel(context, args, Buffers(args));
}

std::string problem_of(const MoeArgs& args) {
  const WeightSpec& spec = args.down.spec;
  return name_problem(
      "moe", {tokens_of_problem(args.x.shape[0]), experts_of(args), args.ids.shape[1], args.shared, spec.n, spec.k,
              static_cast<int64_t>(spec.format), static_cast<int64_t>(spec.activations)});
}

const Table<MoeArgs> kKernels(
    "moe",
    {{"sm90a_large_moe", feature::cuda | feature::bulk_copy | feature::wgmma, WOOTZ_IF_SM90A(sm90a_grouped_moe),
      suits_large, "as sm90a_grouped_moe, with 8 tokens or more and 4-bit experts of over 2^24 weights"},
     {"cuda_direct_moe", feature::cuda, WOOTZ_IF_CUDA(with_buffers<cuda_decode_moe>), suits_decode,
      "up to 16 tokens, or more while each expert gets few", kVaries},
     {"cuda_invariant_direct_moe", feature::cuda | feature::bulk_copy | feature::wgmma,
      WOOTZ_IF_SM90A(with_buffers<cuda_invariant_decode_moe>), matches_wgmma,
      "as cuda_direct_moe, with aligned weights and no FP8"},
     {"sm90a_grouped_moe", feature::cuda | feature::bulk_copy | feature::wgmma, WOOTZ_IF_SM90A(sm90a_grouped_moe),
      suits_wgmma, "aligned weights, FP8 only by FP8, and with block scales a width that is a multiple of 64"},
     blackwell::row_of_experts<Family::sm100, Fp8, Form::swapped>("sm100_fp8_swapped_moe"),
     blackwell::row_of_experts<Family::sm100, Fp8, Form::wide>("sm100_fp8_wide_moe"),
     blackwell::row_of_experts<Family::sm100, Fp8Block, Form::swapped>("sm100_fp8_block_swapped_moe"),
     blackwell::row_of_experts<Family::sm100, Fp8Block, Form::wide>("sm100_fp8_block_wide_moe"),
     blackwell::row_of_experts<Family::sm100, Nvfp4Rows, Form::swapped>("sm100_nvfp4_swapped_moe"),
     blackwell::row_of_experts<Family::sm100, Nvfp4Rows, Form::wide>("sm100_nvfp4_wide_moe"),
     blackwell::row_of_experts<Family::sm120, Fp8Block, Form::wide>("sm120_fp8_wide_moe"),
     blackwell::row_of_experts<Family::sm120, Nvfp4Rows, Form::wide>("sm120_nvfp4_wide_moe"),
     {"cuda_grouped_moe", feature::cuda, WOOTZ_IF_CUDA(cuda_grouped_moe)},
     {"cpu_moe", feature::cpu, cpu_moe}},
    problem_of);

MoeArgs checked(const Check& check, const MoeArgs& given) {
  MoeArgs args = given;
  const int64_t tokens = args.x.shape[0], hidden = args.down.spec.n;
  if (args.x_scales || args.x_group_scales) {
    check_x(check, args.x, args.x_scales, args.gate_up.spec, args.x_group_scales, args.x_swizzled != 0);
  } else {
    check.tensor("x", args.x, check.matrix_dtypes(), {kAny, hidden});
  }
  check.tensor("out", args.out, size_of(args.x.dtype) == 1 ? check.matrix_dtypes() : args.x.dtype, {tokens, hidden});
  check_experts(check, args);
  check.tensor("ids", args.ids, kIndices, {tokens, kAny});
  const int64_t top_k = args.ids.shape[1];
  check.tensor("weights", args.weights, DType::float32,
               {tokens, top_k + (args.shared && args.weights.shape[1] > top_k)});
  check.that(std::max(tokens, slots_of(args)) <= kMaxExtent, "tokens go to ", slots_of(args),
             " experts in all, expected at most 2^30");
  check.optional("expert_map", args.expert_map, DType::int32, {kAny});
  check.optional("residual", args.residual, args.out.dtype, {tokens, hidden});
  check.writes("out", {"residual"});
  // Experts of no width add nothing.
  if (args.down.weight.elements() == 0 || args.down.spec.k == 0) args.ids.shape[1] = args.shared = 0;
  for (ExpertWeights* w : {&args.gate_up, &args.down}) open_weight(w->weight, w->weight_scales, w->spec);
  return args;
}

int64_t bytes_needed(const Context& context, const MoeArgs& args) {
  const int64_t dequantized = dequantized_size(args, args.gate_up.spec.k, args.out.dtype);
  if (!context.device().is_cuda()) return dequantized;
  return std::max(dequantized + Buffers(args).bytes,
                  blackwell::kAnyIsBuilt ? blackwell::groups_size(args, context.info()) : 0);
}

}  // namespace

bool suits_wgmma(const MoeArgs& args) {
  auto suits = [](const ExpertWeights& w) {
    const WeightSpec& spec = w.spec;
    // Each side of a tile must lie within one block of scales.
    const bool one_scale = spec.gated ? spec.block_rows >= 64 && spec.n % 128 == 0 : spec.block_rows >= 128;
    if (info_of(spec).block_scales && !one_scale) return false;
    auto describable = [&](int d) { return w.weight.shape[d] == 1 || w.weight.strides[d] > 0; };
    return x_lines_of(spec) == 1 && rows_aligned(16, w.weight) && describable(0) && describable(1) &&
           w.weight.strides[0] < int64_t{1} << 39 && std::max(spec.n, spec.k) < kMaxExtent / 2;
  };
  return suits(args.gate_up) && suits(args.down);
}

void check_experts(const Check& check, const MoeArgs& args) {
  const WeightSpec &first = args.gate_up.spec, &second = args.down.spec;
  check_spec(check, first), check_spec(check, second);
  check.that(first.gated && !second.gated && first.n == 2 * second.k && first.k == second.n, "gate_up is [", first.n,
             ", ", first.k, "] and down [", second.n, ", ", second.k,
             "], expected a gated [2 * width, hidden] and [hidden, width]");
  check.that(&info_of(first) == &info_of(second) && first.activations == second.activations,
             "gate_up and down differ in format or precision, expected one");
  check.that(is_prefetchable(first), "the weights' format is plain, expected packed weights");
  const int64_t experts = experts_of(args);
  check.that(experts >= 0 && experts <= kMaxExperts, "there are ", experts, " experts, expected at most ", kMaxExperts);
  check.that(args.shared >= 0 && args.shared <= experts, "shared is ", args.shared, ", expected 0 to ", experts);
  for (const ExpertWeights* w : {&args.gate_up, &args.down}) {
    check_stack(check, w->weight, w->weight_scales, w->spec, args.out.dtype, experts);
    if (w->input_scales) check.tensor("input_scales", w->input_scales, DType::float32, {experts}, kAnyStrides);
    check.optional("bias", w->bias, args.out.dtype, {experts, w->spec.n});
  }
  check.that(inputs_of(args.activation) != Inputs::one && args.activation > Activation::none, "activation is ",
             static_cast<int64_t>(args.activation), ", expected a gated one");
  check_activation_options(check, args);
}

const Table<MoeArgs>& moe_kernels() { return kKernels; }

void check_op(const Context& context, const MoeArgs& args) { checked(Check("moe", context.device()), args); }

int64_t workspace_size(const Context& context, const MoeArgs& args) {
  return bytes_needed(context, checked(Check("moe", context.device()), args));
}

void moe(Context& context, const MoeArgs& given) {
  const Check check("moe", context.device());
  MoeArgs args = checked(check, given);
  check.workspace(args.workspace, bytes_needed(context, args));
  const auto reduce = checked_reduce(check, args.reduce, args.out);
  args.reduce = reduce && takes_peer_stores(*reduce) ? &*reduce : nullptr;
  if (args.out.elements() && has_codes(args) && !kKernels.can(context, args, kTakesCodes))
    dequantize_x(context, args, args.gate_up.spec.k, args.out.dtype);
  if (args.out.elements()) kKernels.run(context, args);
  if (reduce) finish_reduce(context, *reduce, /*sent=*/args.reduce);
}

}  // namespace wootz
