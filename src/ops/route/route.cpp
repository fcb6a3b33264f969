#include "core/check.h"
#include "core/table.h"
#include "ops/route/kernels.h"

namespace wootz {
namespace {

const Table<RouteArgs> kKernels("route", {{"cuda_route", feature::cuda, WOOTZ_IF_CUDA(cuda_route)},
                                          {"cpu_route", feature::cpu, cpu_route}});

}  // namespace

void check_op(const Context& context, const RouteArgs& args) {
  const Check check("route", context.device());
  check.tensor("logits", args.logits, kFloats, {kAny, kAny});
  const int64_t tokens = args.logits.shape[0], experts = args.logits.shape[1];
  check.that(experts > 0 && experts <= kMaxRoutedExperts, "logits has width ", experts, ", expected 1 to ",
             kMaxRoutedExperts);
  check.that(args.scoring == Scoring::softmax || args.scoring == Scoring::sigmoid, "scoring is ",
             static_cast<int64_t>(args.scoring), ", expected softmax or sigmoid");
  check.that(args.groups > 0 && experts % args.groups == 0, "groups is ", args.groups, ", expected a divisor of ",
             experts);
  check.that(args.top_groups > 0 && args.top_groups <= args.groups, "top_groups is ", args.top_groups,
             ", expected 1 to ", args.groups);
  check.tensor("ids", args.ids, DType::int32, {tokens, kAny});
  const int64_t top_k = args.ids.shape[1], candidates = experts / args.groups * args.top_groups;
  check.that(top_k > 0 && top_k <= candidates, "top_k is ", top_k, ", expected 1 to ", candidates);
  check.tensor("weights", args.weights, DType::float32, {tokens, top_k + bool(args.shared_logits)});
  check.optional("bias", args.bias, kFloats, {experts});
  check.optional("padding", args.padding, DType::uint8, {tokens});
  check.optional("expert_scales", args.expert_scales, DType::float32, {experts});
  check.optional("shared_logits", args.shared_logits, kFloats, {tokens, 1});
  check.writes("ids"), check.writes("weights");
}

void route(Context& context, const RouteArgs& args) {
  check_op(context, args);
  if (args.logits.shape[0]) kKernels.run(context, args);
}

}  // namespace wootz
