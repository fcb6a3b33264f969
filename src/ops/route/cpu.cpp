#include <algorithm>
#include <numeric>
#include <vector>

#include "core/parallel.h"
#include "ops/route/kernels.h"

namespace wootz {
namespace {

/// The indices of `ranks`, highest first.
std::vector<int> order_of(const std::vector<uint32_t>& ranks) {
  std::vector<int> order(ranks.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return ranks[a] > ranks[b]; });
  return order;
}

void route_token(const Router& r, int64_t token) {
  const bool padding = r.padding && r.padding[token];
  r.weigh_shared(token, r.shared_logit(token), padding);
  if (padding) {
    std::fill_n(r.ids.row(token), r.top_k, -1);
    std::fill_n(r.weights.row(token), r.top_k, 0.0f);
    return;
  }
  auto logit = [&](int expert) { return r.logits[token * r.logits_stride + expert]; };
  float largest = -INFINITY;
  double total = 0;
  for (int e = 0; e < r.experts; ++e) largest = fmaxf(largest, logit(e));
  for (int e = 0; r.softmax && e < r.experts; ++e) total += expf(logit(e) - largest);
  auto score = [&](int e) {
    return r.softmax ? expf(logit(e) - largest) / static_cast<float>(total) : 1 / (1 + expf(-logit(e)));
  };

  std::vector<uint32_t> ranks(r.experts), group_ranks(r.groups);
  for (int group = 0; group < r.groups; ++group) {
    BestTwo best;
    for (int e = group * r.group_size; e < (group + 1) * r.group_size; ++e) {
      best.add(ranks[e] = r.expert_rank(logit(e), score(e), r.bias ? r.bias[e] : 0));
    }
    group_ranks[group] = r.group_rank(best);
  }
  const std::vector<int> groups = order_of(group_ranks);
  for (int i = r.top_groups; i < r.groups; ++i) {
    std::fill_n(ranks.begin() + int64_t{groups[i]} * r.group_size, r.group_size, kExcluded);
  }

  const std::vector<int> experts = order_of(ranks);
  double sum = 0;
  for (int i = 0; i < r.top_k; ++i) sum += score(experts[i]);
  for (int i = 0; i < r.top_k; ++i) {
    r.ids.row(token)[i] = experts[i];
    r.weights.row(token)[i] = score(experts[i]) * r.factor(static_cast<float>(sum)) * r.expert_scale(experts[i]);
  }
}

}  // namespace

void cpu_route(Context& context, const RouteArgs& args) {
  const Router router(args);
  parallel_for(context, router.tokens, 64 * args.logits.elements(), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) route_token(router, token);
  });
}

}  // namespace wootz
