// The persistent kernel: many layers of one token's step in one launch, with a block on each SM.
//
// The bound is reading the weights, so memory must not idle while one phase's results travel to the next. A producer
// therefore runs ahead through the phases, by as much as shared memory holds. Nothing stops it but a choice of experts.

#include "device/launch.cuh"
#include "gemm/row_tiles.cuh"
#include "step/attention.cuh"
#include "step/choice.cuh"
#include "step/delta.cuh"
#include "step/dots.cuh"
#include "step/gemm.cuh"
#include "step/plan.h"

namespace wootz::persistent {
namespace {

/// Moves on along the tape.
template <class Phase, class Own>
WOOTZ_DEVICE void run_phase(Own& role, int& at) {
  const auto& phase = *reinterpret_cast<const Phase*>(role.s.tape + std::exchange(at, at + sizeof(Phase)));
  warm_parameters(phase);
  if (role.s.longest_delay) __nanosleep(uniform(uint32_t(clock()) * 0x9E3779B9 >> 8) % role.s.longest_delay);
  if constexpr (std::is_same_v<Phase, GemmPhase>) pin(at += phase.row_major * sizeof(RowMajor));
  run(role, phase);
}

template <class Own>
WOOTZ_DEVICE void run_phases(Own role) {
#pragma unroll 1
  for (int at = 0;;) {
    switch (Kind(role.s.tape[at])) {
      case Kind::gemm: run_phase<GemmPhase>(role, at); break;
      case Kind::attention: run_phase<AttentionPhase>(role, at); break;
      case Kind::dots: run_phase<DotsPhase>(role, at); break;
      case Kind::choice: run_phase<ChoicePhase>(role, at); break;
      case Kind::delta: run_phase<DeltaPhase>(role, at); break;
      case Kind::branch: run_phase<BranchPhase>(role, at); break;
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
  uint4* mail;
  const uint4* rows[2];  ///< The hidden states, and any branch.
  int64_t vectors;
  int row_vectors, row_pitch;

  int64_t items() const { return vectors; }

  WOOTZ_DEVICE void operator()(int64_t item) const {
    remote::Packet packet = {kEmpty, kEmpty, kEmpty, kEmpty};
    for (int i = 0; i < 2; ++i) {
      if (const int64_t own = item - i * row_pitch; rows[i] && own >= 0 && own < row_vectors)
        packet = never_empty(bit_cast<remote::Packet>(uint4(rows[i][own])));
    }
    mail[item] = bit_cast<uint4>(packet);
  }
};

}  // namespace

void sm90a_launch(Context& context, Plan plan) {
  // It has no tile shapes to choose from, so its variants are delays, in microseconds.
  plan.schedule.longest_delay = static_cast<int>(1000 * std::min<int64_t>(context.settings().variant, 1000));
  static_assert(sizeof(TmaDescriptor) == Schedule::kDescriptorBytes);
  for (const auto& [weight, spec, place] : plan.described) {
    const bool stack = weight.dims > 2;
    new (plan.schedule.tape + place)
        TmaDescriptor(describe_tiles(stack ? select(weight, 0, 0) : weight, spec, tiles_per_stage(info_of(spec)),
                                     stack ? (weight.shape[0] - 1) * spec.n / row_of(spec, 1, 0) : 0));
  }
  const int row_vectors = static_cast<int>(row_bytes(plan.hidden) / kVectorBytes);
  launch_job(context, OpenMail{reinterpret_cast<uint4*>(plan.mail),
                               {data_of<const uint4>(plan.hidden), data_of<const uint4>(plan.branch)},
                               plan.mail_bytes / kVectorBytes,
                               row_vectors,
                               round_up(row_vectors, 8)});
  const Grid grid{.blocks = context.info().sms,
                  .threads = kThreads,
                  .shared_memory = plan.schedule.shared_memory,
                  .overlap = false,
                  .cooperative = true};
  with_16bit_type(plan.hidden.dtype, [&]<class T>() { launch<step_kernel<T>>(context, grid, plan.schedule); });
}

}  // namespace wootz::persistent
