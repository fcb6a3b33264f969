// The runs of ops that the persistent kernel knows. Each reads the hidden states of one token through a norm, and adds
// to them in place.
#pragma once

#include <optional>
#include <span>

#include "wootz/step.h"

namespace wootz::persistent {

/// A linear layer, and what its x has been through since it was floats.
struct Projection {
  const LinearArgs* args;
  Quantizer quantizer;
};

struct AttentionSublayer {
  Projection first;
  const RopeArgs& rope;
  const AttentionArgs& attention;
  const GateArgs* gate;
  Projection last;
};

struct DeltaSublayer {
  Projection first;
  const LinearArgs& gates;
  const DeltaRuleArgs& rule;
  Projection last;
};

struct MlpSublayer {
  Projection first, last;
};

struct MoeSublayer {
  const LinearArgs& router;
  const RouteArgs& route;
  const MoeArgs& moe;
};

inline const Tensor& hidden_of(const RmsNormArgs& norm) { return norm.x_weight ? norm.residual : norm.x; }

struct Sublayer {
  RmsNormArgs norm;  ///< With an `x_weight`, it first adds the last sublayer's `branch`.
  std::variant<AttentionSublayer, DeltaSublayer, MlpSublayer, MoeSublayer> ops;
  Tensor branch;  ///< Its result, if that is left for the next norm to add.
  int op_count;

  const Tensor& hidden() const { return hidden_of(norm); }

  /// Whether it goes on from where that one ends.
  bool follows(const Sublayer& last) const;
};

inline size_t op_count_of(std::span<const Sublayer> sublayers) {
  size_t count = 0;
  for (const Sublayer& sublayer : sublayers) count += sublayer.op_count;
  return count;
}

/// The one that `ops` begin with. They have been checked.
std::optional<Sublayer> first_sublayer(std::span<const StepOp> ops);

}  // namespace wootz::persistent
