// The kernels of `route`, and the arithmetic that they share.
#pragma once

#include "core/view.h"
#include "wootz/route.h"

namespace wootz {

inline constexpr int kMaxRoutedExperts = 1024;

void check_op(const Context& context, const RouteArgs& args);

void cuda_route(Context& context, const RouteArgs& args);
void cpu_route(Context& context, const RouteArgs& args);

/// Ranks sort as the numbers do, with NaN below them, and kExcluded below that.
inline constexpr uint32_t kExcluded = 0, kNanRank = 1;

WOOTZ_INLINE uint32_t rank_of(float value) {
  const auto bits = bit_cast<uint32_t>(value + 0.0f);  // The two zeros tie.
  return value != value ? kNanRank : (bits >> 31 ? ~bits : bits | 1U << 31);
}

/// Both of the lowest ranks give NaN.
WOOTZ_INLINE float value_of(uint32_t rank) { return bit_cast<float>(rank >> 31 ? rank & ~(1U << 31) : ~rank); }

/// The two highest of some ranks.
struct BestTwo {
  uint32_t first = kExcluded, second = kExcluded;

  WOOTZ_INLINE void add(uint32_t rank) {
    const uint32_t lower = rank < first ? rank : first;
    first = rank < first ? first : rank, second = lower < second ? second : lower;
  }
};

struct Router {
  View<float> weights;
  View<int32_t> ids;
  Floats logits, bias, shared_logits;
  const float* expert_scales;
  const uint8_t* padding;
  int64_t tokens, logits_stride, shared_stride;
  int experts, top_k, groups, top_groups, group_size;
  bool softmax, renormalize;
  float scale;

  explicit Router(const RouteArgs& args)
      : weights(args.weights),
        ids(args.ids),
        logits(args.logits),
        bias(args.bias),
        shared_logits(args.shared_logits),
        expert_scales(data_of<const float>(args.expert_scales)),
        padding(data_of<const uint8_t>(args.padding)),
        tokens(args.logits.shape[0]),
        logits_stride(args.logits.strides[0]),
        shared_stride(args.shared_logits.strides[0]),
        experts(static_cast<int>(args.logits.shape[1])),
        top_k(static_cast<int>(args.ids.shape[1])),
        groups(static_cast<int>(args.groups)),
        top_groups(static_cast<int>(args.top_groups)),
        group_size(experts / groups),
        softmax(args.scoring == Scoring::softmax),
        renormalize(args.renormalize != 0),
        scale(static_cast<float>(args.scale)) {}

  /// Without a bias the logits give the order, which scores lose where they saturate.
  WOOTZ_INLINE uint32_t expert_rank(float logit, float score, float own_bias) const {
    return rank_of(bias ? score + own_bias : logit);
  }

  WOOTZ_INLINE uint32_t group_rank(BestTwo best) const {
    return bias && group_size > 1 ? rank_of(value_of(best.first) + value_of(best.second)) : best.first;
  }

  /// What makes weights of the chosen scores.
  WOOTZ_INLINE float factor(float their_sum) const { return renormalize ? scale / (their_sum + 1e-20f) : scale; }

  WOOTZ_INLINE float expert_scale(int expert) const { return expert_scales ? expert_scales[expert] : 1; }

  WOOTZ_INLINE float shared_logit(int64_t token) const {
    return shared_logits ? shared_logits[token * shared_stride] : 0;
  }

  WOOTZ_INLINE void weigh_shared(int64_t token, float logit, bool is_padding) const {
    if (shared_logits) weights.row(token)[top_k] = is_padding ? 0 : 1 / (1 + expf(-logit));
  }
};

}  // namespace wootz
