#include "core/carver.h"
#include "core/table.h"
#include "epilogue/quantizer.h"
#include "ops/delta/kernels.h"
#include "wootz/activation.h"

namespace wootz {
namespace delta {
namespace {

bool may_have_chunks(const DeltaRuleArgs& args) { return args.q_starts && args.q.shape[0] > kMostRecurrent; }

/// `mixed` comes first, so that it stays in place when `then_gate` takes z away.
struct Workspace {
  Tensor mixed, o;
  int64_t bytes;

  explicit Workspace(const DeltaRuleArgs& args) {
    Carver carver(args.workspace.data);
    const Tensor& q = args.q;
    auto take = [&](bool needed, int64_t width) {
      if (!needed) return Tensor{};
      return Tensor::dense(carver.take<char>(q.shape[0] * width * size_of(q.dtype)), q.dtype, q.device,
                           {q.shape[0], width});
    };
    mixed = take(args.conv_weight && q.device.is_cuda() && may_have_chunks(args), Heads(args).channels());
    o = take(bool(args.z), Heads(args).width());
    bytes = carver.bytes();
  }
};

/// For a kernel that writes o.
template <auto kKernel>
void then_gate(Context& context, const DeltaRuleArgs& args) {
  if (!args.z) return kKernel(context, args);
  DeltaRuleArgs plain = args;
  plain.out = Workspace(args).o, plain.z = plain.norm_weight = {}, plain.quantizer = {};
  kKernel(context, plain);
  gate(context, {.out = args.out,
                 .x = plain.out,
                 .gates = args.z,
                 .activation = Activation::silu,
                 .weight = args.norm_weight,
                 .eps = args.eps,
                 .quantizer = args.quantizer});
}

#if WOOTZ_WITH_CUDA
void all_recurrent(Context& context, const DeltaRuleArgs& args) { cuda_recurrent(context, args, /*only_short=*/false); }

void recurrent(Context& context, const DeltaRuleArgs& args) {
  fuses_norm(args) ? all_recurrent(context, args) : then_gate<all_recurrent>(context, args);
}

template <auto kChunked>
void by_length(Context& context, const DeltaRuleArgs& args) {
  cuda_recurrent(context, args, /*only_short=*/true);
  if (!args.conv_weight) return kChunked(context, args);
  const Tensor mixed = Workspace(args).mixed;
  cuda_convolve(context, args, mixed);
  DeltaRuleArgs convolved = args;
  int64_t first = 0;
  for (Tensor* x : {&convolved.q, &convolved.k, &convolved.v}) {
    x->data = columns_from(mixed, first, 0).data, x->strides[0] = mixed.strides[0], x->strides[1] = x->shape[2];
    first += x->shape[1] * x->shape[2];
  }
  kChunked(context, convolved);
}
#endif

bool suits_chunks(const DeltaRuleArgs& args) {
  return may_have_chunks(args) && (args.max_q_len == 0 || args.max_q_len > kMostRecurrent) &&
         inputs_in_vectors(args, 8) && rows_aligned(16, args.states, args.z ? Tensor{} : args.out);
}

constexpr auto kChunks = "rows of aligned eights of values, four taps, and a request that may have over 16 tokens";

const Table<DeltaRuleArgs> kKernels(
    "delta_rule", {{"sm90a_chunked_delta", feature::wgmma, WOOTZ_IF_SM90A(then_gate<by_length<sm90a_chunked>>),
                    suits_chunks, kChunks, kVaries},
                   {"cuda_chunked_delta", feature::cuda, WOOTZ_IF_CUDA(then_gate<by_length<cuda_chunked>>),
                    suits_chunks, kChunks, kVaries},
                   {"cuda_recurrent_delta", feature::cuda, WOOTZ_IF_CUDA(recurrent)},
                   {"cpu_delta", feature::cpu, then_gate<cpu_recurrent>}});

void check_heads(const Check& check, const DeltaRuleArgs& args) {
  check.tensor("q", args.q, check.matrix_dtypes(), {kAny, kAny, kAny});
  const int64_t tokens = args.q.shape[0], key_heads = args.q.shape[1], key_dim = args.q.shape[2];
  const DTypes or_wide = DTypes(args.q.dtype) | DType::float32;
  check.tensor("k", args.k, args.q.dtype, {tokens, key_heads, key_dim});
  check.tensor("a", args.a, or_wide, {tokens, key_heads, kAny});
  const int64_t group = args.a.shape[2], value_heads = key_heads * group;
  check.that(value_heads > 0 && value_heads < 1 << 16, "a has ", value_heads, " heads, expected 1 to 65,535");
  check.that(tokens * value_heads <= kMaxPositions, "a has ", tokens * value_heads, " values, expected under 2^30");
  check.tensor("b", args.b, args.a.dtype, {tokens, key_heads, group});
  check.tensor("states", args.states, or_wide, {kAny, value_heads, kAny, key_dim});
  const int64_t value_dim = args.states.shape[2];
  for (const auto& [name, dim] : {std::pair("q", key_dim), std::pair("v", value_dim)})
    check.that(dim > 0 && dim <= kMaxDim, name, " has heads of ", dim, " values, expected 1 to ", kMaxDim);
  check.tensor("v", args.v, args.q.dtype, {tokens, key_heads, group * value_dim});

  for (const auto& [name, rate] : {std::pair("a_log", args.a_log), std::pair("dt_bias", args.dt_bias)}) {
    if (args.a_log || args.dt_bias) check.tensor(name, rate, DType::float32, {value_heads});
  }
  if (args.z || args.norm_weight || args.quantizer.format != Quantization::none) {
    check.tensor("z", args.z, args.q.dtype, {tokens, key_heads, group * value_dim});
    check.tensor("norm_weight", args.norm_weight, args.q.dtype, {value_dim});
  }
  check.norm(args.eps, 0, true);
}

void check_batch(const Check& check, const DeltaRuleArgs& args) {
  check.tensor("lengths", args.lengths, DType::int32, {args.q_starts ? kAny : args.q.shape[0]});
  const int64_t batch = args.lengths.shape[0];
  check.that(batch < 1 << 24, "lengths has ", batch, " requests, expected under 2^24");
  check.optional("q_starts", args.q_starts, DType::int32, {batch + 1});
  check.that(args.max_q_len >= 0, "max_q_len is ", args.max_q_len, ", expected 0 or more");
  check.tensor("slots", args.slots, DType::int32, {batch, kAny});
  check.that(args.slots.shape[1] > 0, "slots has no columns, expected 1 or more");
  check.optional("accepted", args.accepted, DType::int32, {batch});
  check.optional("checkpoints", args.checkpoints, DType::int32, {batch, 2});
}

void check_convolution(const Check& check, const DeltaRuleArgs& args) {
  const int64_t channels = Heads(args).channels();
  check.tensor("conv_weight", args.conv_weight, args.q.dtype, {channels, kAny});
  const int64_t taps = args.conv_weight.shape[1];
  check.that(taps > 0 && taps <= kMaxTaps, "conv_weight has ", taps, " taps, expected 1 to ", kMaxTaps);
  check.tensor("conv_states", args.conv_states, args.q.dtype, {args.states.shape[0], kAny, channels});
  const int64_t rows = taps - 1 + (args.accepted ? args.slots.shape[1] - 1 : 0);
  check.that(args.conv_states.shape[1] >= rows, "conv_states has ", args.conv_states.shape[1],
             " rows in a slot, expected at least ", rows);
}

void check_inputs(const Check& check, const DeltaRuleArgs& args) {
  check_heads(check, args), check_batch(check, args);
  if (args.conv_weight || args.conv_states) check_convolution(check, args);
}

}  // namespace
}  // namespace delta

int64_t workspace_size(const Context& context, const DeltaRuleArgs& args) {
  delta::check_inputs(Check("delta_rule", context.device()), args);
  return delta::Workspace(args).bytes;
}

void check_op(const Context& context, const DeltaRuleArgs& args) {
  const Check check("delta_rule", context.device());
  delta::check_inputs(check, args);
  check_output(check, args.out, args.quantizer, args.q.shape[0], delta::Heads(args).width(), args.q.dtype);
  for (const char* name : {"out", "scales", "states", "conv_states"}) check.writes(name);
  check.workspace(args.workspace, delta::Workspace(args).bytes);
}

void delta_rule(Context& context, const DeltaRuleArgs& args) {
  check_op(context, args);
  if (args.q.shape[0]) delta::kKernels.run(context, args);
}

}  // namespace wootz
