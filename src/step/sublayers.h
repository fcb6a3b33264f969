// The runs of ops that the persistent kernel knows. Each reads the hidden states of one token through a norm, and adds
// to them in place.
#pragma once

#include <optional>
#include <span>

#include "wootz/step.h"

namespace wootz::persistent {

struct AttentionSublayer {
  const LinearArgs& first;
  const RopeArgs& rope;
  const AttentionArgs& attention;
  const LinearArgs& last;
};

struct MlpSublayer {
  const LinearArgs &first, &last;
};

struct MoeSublayer {
  const LinearArgs& first;
  const RouteArgs& route;
  const MoeArgs& last;
};

struct Sublayer {
  std::variant<AttentionSublayer, MlpSublayer, MoeSublayer> ops;
  int op_count;

  const Tensor& hidden() const {
    return std::visit([](const auto& own) -> const Tensor& { return own.first.x; }, ops);
  }
};

inline size_t op_count_of(std::span<const Sublayer> sublayers) {
  size_t count = 0;
  for (const Sublayer& sublayer : sublayers) count += sublayer.op_count;
  return count;
}

/// The one that `ops` begin with. They have been checked.
std::optional<Sublayer> first_sublayer(std::span<const StepOp> ops);

/// Whether two tensors with dense rows are the same values.
bool is_same(const Tensor& a, const Tensor& b);

}  // namespace wootz::persistent
