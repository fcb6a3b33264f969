// Experts whose rows an all-to-all has brought them, each in a batch of fixed capacity.

#include <vector>

#include "formats/formats.h"
#include "gemm/operands.h"
#include "gemm/routing.h"
#include "ops/moe/grouped.h"
#include "ops/moe/kernels.h"

namespace wootz {
namespace {

void cpu_batched_moe(Context& context, const BatchedMoeArgs& args) {
  const Check check("moe_batched", context.device());
  const auto* counts = data_of<const int32_t>(args.counts);
  const int64_t experts = args.counts.shape[0], capacity = args.x.shape[1];
  for (int64_t expert = 0, room = args.max_rows; expert < experts; room -= counts[expert++]) {
    const int64_t most = std::min(capacity, room);
    check.that(counts[expert] >= 0 && counts[expert] <= most, "counts has ", counts[expert], " at ", expert,
               ", expected 0 to ", most);
  }
  for (int32_t expert = 0; expert < experts; ++expert) {
    const int64_t rows = counts[expert];
    std::vector<int32_t> ids(rows, expert);
    std::vector<float> weights(rows, 1);
    MoeArgs own = as_slots(args, rows);
    own.out.data = select(args.out, 0, expert).data, own.x.data = select(args.x, 0, expert).data;
    own.x_scales = select(args.x_scales, 0, expert);
    own.ids = Tensor::dense(ids.data(), DType::int32, {}, {rows, 1});
    own.weights = Tensor::dense(weights.data(), DType::float32, {}, {rows, 1});
    cpu_moe(context, own);
  }
}

const Table<BatchedMoeArgs> kKernels(
    "moe_batched",
    {{"sm90a_batched_moe", feature::cuda | feature::bulk_copy | feature::wgmma, WOOTZ_IF_SM90A(sm90a_batched_moe),
      [](const BatchedMoeArgs& args) { return suits_wgmma(as_slots(args, 0)); }, "as sm90a_grouped_moe"},
     {"cuda_batched_moe", feature::cuda, WOOTZ_IF_CUDA(cuda_batched_moe)},
     {"cpu_batched_moe", feature::cpu, cpu_batched_moe}});

BatchedMoeArgs checked(const Check& check, const BatchedMoeArgs& given) {
  BatchedMoeArgs args = given;
  const WeightSpec& spec = args.gate_up.spec;
  const int64_t experts = args.down.weight.shape[0], capacity = args.x.shape[1];
  check.that(!args.x_scales || spec.activations == Precision::fp8,
             "x_scales is given, expected it only for experts with FP8 activations");
  check.tensor("x", args.x, args.x_scales ? DType::float8_e4m3 : check.matrix_dtypes(), {experts, kAny, spec.k});
  check.tensor("out", args.out, args.x_scales ? check.matrix_dtypes() : args.x.dtype, {experts, capacity, spec.k});
  check_experts(check, as_slots(args, 0));
  if (args.x_scales) {
    const int64_t groups = info_of(spec).block_scales && args.x_scales.shape[2] != 1 ? k_blocks_of(spec) : 1;
    check.tensor("x_scales", args.x_scales, DType::float32, {experts, capacity, groups}, kAnyStrides);
  }
  check.tensor("counts", args.counts, DType::int32, {experts});
  check.that(args.max_rows >= 0 && args.expected_rows >= 0, "max_rows is ", args.max_rows, " and expected_rows ",
             args.expected_rows, ", expected 0 or more");
  check.that(args.down.spec.k > 0, "the experts' width is 0, expected more");
  args.max_rows = std::min(args.max_rows ? args.max_rows : experts * capacity, experts * capacity);
  args.expected_rows = std::min(args.expected_rows ? args.expected_rows : args.max_rows, args.max_rows);
  check.that(args.max_rows <= kMaxExtent, "x has ", args.max_rows, " rows, expected at most 2^30");
  check.writes("out");
  for (ExpertWeights* w : {&args.gate_up, &args.down}) open_weight(w->weight, w->weight_scales, w->spec);
  return args;
}

int64_t bytes_needed(const Context& context, const BatchedMoeArgs& args) {
  return context.device().is_cuda() ? Buffers(as_slots(args, args.max_rows)).bytes : 0;
}

}  // namespace

MoeArgs as_slots(const BatchedMoeArgs& args, int64_t rows) {
  MoeArgs own{.out = select(args.out, 0, 0),
              .x = select(args.x, 0, 0),
              .x_scales = select(args.x_scales, 0, 0),
              .gate_up = args.gate_up,
              .down = args.down,
              .activation = args.activation,
              .alpha = args.alpha,
              .limit = args.limit,
              .workspace = args.workspace};
  own.out.shape[0] = own.x.shape[0] = own.ids.shape[0] = rows, own.ids.shape[1] = 1;
  return own;
}

int64_t workspace_size(const Context& context, const BatchedMoeArgs& args) {
  return bytes_needed(context, checked(Check("moe_batched", context.device()), args));
}

void moe_batched(Context& context, const BatchedMoeArgs& given) {
  const Check check("moe_batched", context.device());
  const BatchedMoeArgs args = checked(check, given);
  check.workspace(args.workspace, bytes_needed(context, args));
  if (args.out.elements()) kKernels.run(context, args);
}

}  // namespace wootz
