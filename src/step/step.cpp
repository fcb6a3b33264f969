#include "ops/attention/checks.h"
#include "ops/delta/kernels.h"
#include "ops/gate/kernels.h"
#include "ops/linear/kernels.h"
#include "ops/moe/kernels.h"
#include "ops/norm/kernels.h"
#include "ops/quantize/kernels.h"
#include "ops/rope/kernels.h"
#include "step/plan.h"

namespace wootz {
namespace {

/// Ops that one kernel takes.
struct Stretch {
  std::span<const StepOp> ops;
  std::optional<std::vector<persistent::Sublayer>> sublayers;  ///< If they suit one launch.
  Tensor workspace;
};

template <class Args>
concept HasWorkspace = requires(Args args) {
  args.workspace;
};

/// Calls `visit(args)` for each op, with the step's workspace.
template <class Visit>
void for_each_op(std::span<const StepOp> ops, const Tensor& workspace, Visit visit) {
  auto with_workspace = [&]<class Args>(Args args) {
    if constexpr (HasWorkspace<Args>) args.workspace = workspace;
    visit(args);
  };
  for (const StepOp& op : ops) std::visit(with_workspace, op);
}

void run_op(Context& context, const LinearArgs& args) { linear(context, args); }
void run_op(Context& context, const RopeArgs& args) { rope(context, args); }
void run_op(Context& context, const AttentionArgs& args) { attention(context, args); }
void run_op(Context& context, const RouteArgs& args) { route(context, args); }
void run_op(Context& context, const MoeArgs& args) { moe(context, args); }
void run_op(Context& context, const RmsNormArgs& args) { rms_norm(context, args); }
void run_op(Context& context, const QuantizeArgs& args) { quantize(context, args); }
void run_op(Context& context, const GateArgs& args) { gate(context, args); }
void run_op(Context& context, const DeltaRuleArgs& args) { delta_rule(context, args); }

void chain(Context& context, const Stretch& stretch) {
  for_each_op(stretch.ops, stretch.workspace, [&](const auto& args) { run_op(context, args); });
}

#if WOOTZ_WITH_SM90A
void sm90a_step(Context& context, const Stretch& stretch) {
  persistent::sm90a_launch(context, {*stretch.sublayers, context.info(), stretch.workspace.data});
}
#endif

constexpr const char* kPersistent = "sm90a_step";

/// The first needs no `wgmma`, but is known to be faster only on the cards that have that.
const Table<Stretch> kKernels(
    "step", {{kPersistent, feature::cuda | feature::bulk_copy | feature::wgmma, WOOTZ_IF_SM90A(sm90a_step),
              [](const Stretch& stretch) { return stretch.sublayers.has_value(); },
              "one token, and two layers or more of GQA or the delta rule, with an MLP or experts", kVaries},
             {"cuda_chained_step", feature::cuda, WOOTZ_IF_CUDA(chain)},
             {"cpu_step", feature::cpu, chain}});

std::vector<Stretch> stretches_of(const Context& context, const StepArgs& args) {
  const bool fuses = fuses_steps(context);
  std::vector<Stretch> stretches;
  for (std::span ops(args.ops, args.op_count); !ops.empty();) {
    Stretch own{.workspace = args.workspace};
    if (fuses) own.sublayers = persistent::sublayers_of_launch(ops, context.info());
    const size_t count = own.sublayers ? persistent::op_count_of(*own.sublayers) : 1;
    own.ops = ops.first(count), ops = ops.subspan(count);
    stretches.push_back(own);
  }
  return stretches;
}

/// All of a step that can be settled without its workspace.
struct Survey {
  std::vector<Stretch> stretches;
  int64_t bytes = 0;

  Survey(const Check& check, const Context& context, const StepArgs& args) {
    check.that(args.op_count >= 0 && (args.ops || args.op_count == 0), "op_count is ", args.op_count,
               ", expected 0, or as many as ops has");
    auto check_one = [&]<class Args>(const Args& op) {
      if constexpr (requires { op.reduce; }) check.that(!op.reduce, "an op has an all-reduce, expected none");
      if constexpr (HasWorkspace<Args>) {
        check.that(!op.workspace, "an op has a workspace, expected only the step's");
        bytes = std::max(bytes, workspace_size(context, op));
      }
      // These two have had their inputs checked by that, and the rest needs the workspace.
      if constexpr (!std::is_same_v<Args, AttentionArgs> && !std::is_same_v<Args, DeltaRuleArgs>) check_op(context, op);
    };
    for (const StepOp& op : std::span(args.ops, args.op_count)) std::visit(check_one, op);
    stretches = stretches_of(context, args);
    for (const Stretch& own : stretches) {
      if (own.sublayers) bytes = std::max(bytes, persistent::Plan(*own.sublayers, context.info(), nullptr).mail_bytes);
    }
  }
};

}  // namespace

bool fuses_steps(const Context& context) {
  // Another op's kernel that is forced must run.
  if (const char* forced = context.settings().kernel; forced && forced != std::string_view(kPersistent)) return false;
  const auto rows = kKernels.candidates({.sublayers = std::vector<persistent::Sublayer>()}, context.info());
  return !rows.empty() && rows[0].kernel == kPersistent;
}

int64_t workspace_size(const Context& context, const StepArgs& args) {
  return Survey(Check("step", context.device()), context, args).bytes;
}

void step(Context& context, const StepArgs& args) {
  const Check check("step", context.device());
  const Survey survey(check, context, args);
  check.workspace(args.workspace, survey.bytes);
  for_each_op({args.ops, args.ops + args.op_count}, args.workspace, [&]<class Args>(const Args& op) {
    if constexpr (HasWorkspace<Args>) check_op(context, op);
  });
  for (const Stretch& stretch : survey.stretches) kKernels.run(context, stretch);
}

}  // namespace wootz
