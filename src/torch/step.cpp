// Python describes a step by calling its ops while they are deferred.

#include <utility>

#include "torch/binding.h"

namespace wootz::binding {
namespace {

struct Waiting {
  std::vector<StepOp> ops;
  std::vector<TorchTensor> tensors;
};

thread_local MaybeTensor hidden;  ///< While ops are deferred.
thread_local Waiting waiting;

bool fuses_steps(int64_t device) { return wootz::fuses_steps(context_on({static_cast<int32_t>(device)})); }

void begin_step(const TorchTensor& states) { hidden = states; }

void end_step() {
  const struct Ending {
    ~Ending() { hidden.reset(), waiting = {}; }
  } ending;
  deferral::run_waiting();
}

const Op kOps[] = {{"_fuses_steps(int device) -> bool", WOOTZ_BOX(fuses_steps)},
                   {"_begin_step(Tensor(a!) hidden) -> ()", WOOTZ_BOX(begin_step)},
                   {"_end_step() -> ()", WOOTZ_BOX(end_step)}};

}  // namespace

bool deferral::is_on() { return hidden.has_value(); }

void deferral::keep(const TorchTensor& tensor) {
  if (is_on()) waiting.tensors.push_back(tensor);
}

void deferral::add(const StepOp& op) { waiting.ops.push_back(op); }

void deferral::run_waiting() {
  if (waiting.ops.empty()) return;
  const Waiting own = std::exchange(waiting, {});
  run_with_workspace(wootz::step, *hidden, {.ops = own.ops.data(), .op_count = std::ssize(own.ops)});
}

}  // namespace wootz::binding
