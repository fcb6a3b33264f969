// The persistent kernel: many layers of one token's step in one launch, with a block on each SM.
//
// The bound is reading the weights, so memory must not idle while one phase's results travel to the next. A producer
// therefore runs ahead through the phases, by as much as shared memory holds. Nothing stops it but a choice of experts.

#include "device/launch.cuh"
#include "step/attention.cuh"
#include "step/gemm.cuh"
#include "step/plan.h"
#include "step/route.cuh"

namespace wootz::persistent {
namespace {

template <class Own>
WOOTZ_DEVICE void run_phases(Own role) {
  const char* tape = role.s.tape;
  auto run_next = [&]<class Phase>() {
    const auto& phase = *reinterpret_cast<const Phase*>(std::exchange(tape, tape + sizeof(Phase)));
    warm_parameters(phase);
    run(role, phase);
  };
#pragma unroll 1
  while (true) {
    switch (*reinterpret_cast<const Kind*>(tape)) {
      case Kind::gemm: run_next.template operator()<GemmPhase>(); break;
      case Kind::attention: run_next.template operator()<AttentionPhase>(); break;
      case Kind::route: run_next.template operator()<RoutePhase>(); break;
      default: return;
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1) step_kernel(const __grid_constant__ Schedule schedule) {
  const int warp = warp_index();
  if (const Role role{schedule}; warp == 0) {
    role.stages.init(kWarp, kConsumers);
    role.sums.init(kConsumers * schedule.sums.releasing_lanes, 1);
    publish_barriers();
  }
  __syncthreads();
  if (warp < kConsumers) return run_phases(Consumer<T>(schedule));
  warp == kConsumers ? run_phases(Producer(schedule)) : run_phases(Finisher<T>(schedule));
}

/// An item is a vector of the mail.
struct OpenMail {
  remote::Packet* mail;
  const uint4* hidden;
  int64_t vectors, hidden_vectors;

  int64_t items() const { return vectors; }

  WOOTZ_DEVICE void operator()(int64_t item) const {
    remote::Packet packet = {kEmpty, kEmpty, kEmpty, kEmpty};
    if (item < hidden_vectors) packet = never_empty(bit_cast<remote::Packet>(uint4(hidden[item])));
    reinterpret_cast<uint4*>(mail)[item] = bit_cast<uint4>(packet);
  }
};

}  // namespace

void sm90a_launch(Context& context, const Plan& plan) {
  launch_job(context, OpenMail{reinterpret_cast<remote::Packet*>(plan.mail), data_of<const uint4>(plan.hidden),
                               plan.mail_bytes / kVectorBytes, row_bytes(plan.hidden) / kVectorBytes});
  const Grid grid{.blocks = context.info().sms,
                  .threads = kThreads,
                  .shared_memory = plan.schedule.shared_memory,
                  .overlap = false,
                  .cooperative = true};
  with_16bit_type(plan.hidden.dtype, [&]<class T>() { launch<step_kernel<T>>(context, grid, plan.schedule); });
}

}  // namespace wootz::persistent
