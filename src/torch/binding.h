// What the files of the binding share. They see nothing of torch but its stable ABI.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "wootz/wootz.h"

namespace wootz::binding {

using TorchTensor = torch::stable::Tensor;
using MaybeTensor = std::optional<TorchTensor>;

using Integers = std::vector<int64_t>;

Tensor view(const TorchTensor& tensor);

inline Tensor view(const MaybeTensor& tensor) { return tensor ? view(*tensor) : Tensor{}; }

/// `recipe` is empty, or the integers of a `Quantizer` in their order.
Quantizer quantizer_of(const Integers& recipe, const MaybeTensor& scales, const MaybeTensor& scale);

/// From its integers, in their order.
WeightSpec spec_of(const Integers& fields);

/// This thread's context for the device, on torch's current stream and with this thread's settings.
Context& context_on(Device device);

Context& context_of(const TorchTensor& tensor);

/// Makes every thread's contexts anew when they are next used.
void renew_contexts();

Record record_of(Device device);

/// For `Settings`, while Python watches the calls.
decltype(Settings::observe) observer();

/// Memory from torch's allocator, which is safe to free as soon as the op has been launched. Absent if `bytes` is 0.
MaybeTensor workspace(const TorchTensor& beside, int64_t bytes);

template <class Args>
void run_with_workspace(void (*op)(Context&, const Args&), const TorchTensor& beside, Args args) {
  Context& context = context_of(beside);
  const MaybeTensor scratch = workspace(beside, workspace_size(context, args));
  args.workspace = view(scratch);
  op(context, args);
}

/// While this thread defers its ops, those that a step can have wait, with their tensors. Any other first runs them.
namespace deferral {
bool is_on();
void keep(const TorchTensor& tensor);
void add(const StepOp& op);
void run_waiting();
}  // namespace deferral

/// For an op that a step can have.
template <class Args>
void run_or_defer(void (*op)(Context&, const Args&), const TorchTensor& beside, const Args& args,
                  bool can_wait = true) {
  if (can_wait && deferral::is_on()) return deferral::add(args);
  if constexpr (requires { args.workspace; }) {
    run_with_workspace(op, beside, args);
  } else {
    op(context_of(beside), args);
  }
}

using Boxed = void (*)(StableIValue* stack, uint64_t arguments, uint64_t results);

/// Has torch throw any error anew, because a wheel's C++ runtime is not the one that would catch it. Argument errors
/// are marked in their text, because the type that Python sees depends on the version of torch.
void call_marking_errors(Boxed function, StableIValue* stack, uint64_t arguments, uint64_t results);

template <Boxed kFunction>
void marking_errors(StableIValue* stack, uint64_t arguments, uint64_t results) {
  call_marking_errors(kFunction, stack, arguments, results);
}

/// The arguments that end the schema of an op with an all-reduce.
#define WOOTZ_REDUCTION                                                                                         \
  "int[] peers, Tensor(s!) sum, bool accumulate, Tensor(f!)? finished, bool normalize, Tensor? finish_weight, " \
  "float finish_eps, float finish_offset, int[] recipe, Tensor(q!)? scales, Tensor? scale"

/// From its integers and addresses, in their order, with a buffer for each rank.
Peers peers_of(const Integers& fields);

/// The two forms of an op whose first parameter is an optional all-reduce of its result.
template <auto kOp>
struct Reducible;

template <class... Own, void (*kOp)(const AllReduceArgs*, Own...)>
struct Reducible<kOp> {
  static void alone(Own... own) { kOp(nullptr, own...); }

  static void reduced(Own... own, const Integers& peers, const TorchTensor& sum, bool accumulate,
                      const MaybeTensor& out, bool normalize, const MaybeTensor& weight, double eps, double offset,
                      const Integers& recipe, const MaybeTensor& scales, const MaybeTensor& scale) {
    const AllReduceArgs args{.peers = peers_of(peers),
                             .sum = view(sum),
                             .residual = accumulate ? view(sum) : Tensor{},
                             .out = view(out),
                             .normalize = normalize,
                             .weight = view(weight),
                             .eps = eps,
                             .quantizer = quantizer_of(recipe, scales, scale),
                             .offset = offset};
    kOp(&args, own...);
  }
};

/// Defines an op of `torch.ops.wootz` as the library loads.
struct Op {
  Op(const char* schema, Boxed function);
};

#define WOOTZ_BOX(function) marking_errors<TORCH_BOX(&(function))>

}  // namespace wootz::binding
