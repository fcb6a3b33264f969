// From a step's ops to a launch of the persistent kernel.
#pragma once

#include <span>

#include "step/phases.h"
#include "step/sublayers.h"

namespace wootz::persistent {

struct Plan {
  /// A weight whose descriptor the tape has room for.
  struct Described {
    Tensor weight;
    WeightSpec spec;
    int place;
  };

  Schedule schedule;
  std::vector<Described> described;
  Tensor hidden, branch;  ///< The mail begins with copies of them, and all the rest must be empty.
  char* mail;             ///< The workspace.
  int64_t mail_bytes;

  /// Without a workspace, only the sizes are of use.
  Plan(std::span<const Sublayer> sublayers, const DeviceInfo& device, void* workspace);
};

/// The sublayers at the start of `ops` that one launch can take on this device, if there are enough.
std::optional<std::vector<Sublayer>> sublayers_of_launch(std::span<const StepOp> ops, const DeviceInfo& device);

void sm90a_launch(Context& context, Plan plan);

}  // namespace wootz::persistent
