#include "device/cta.cuh"
#include "device/launch.cuh"
#include "ops/delta/kernels.h"
#include "ops/delta/recurrent.cuh"

namespace wootz::delta {
namespace {

constexpr int kSmBlocks = 2, kMostCluster = 8;

template <class Block, class Params>
__global__ void __launch_bounds__(Block::kThreads, kSmBlocks) recurrent_kernel(const __grid_constant__ Params p) {
  pdl::release();
  warm_parameters(p);
  Block(OwnLaunch{}, p).run();
}

/// Blocks that take their heads in turn are faster only as one full wave. `Settings::variant` 1 asks for those, and 2
/// for a cluster wherever there can be one.
int cluster_of(const Context& context, const Heads& heads, int64_t groups) {
  const int64_t variant = context.settings().variant;
  const bool can = (context.info().features & feature::clusters) && heads.group <= kMostCluster;
  const bool one_wave = groups >= context.info().sms && groups <= kSmBlocks * context.info().sms;
  return can && (variant ? variant == 2 : !one_wave) ? heads.group : 1;
}

}  // namespace

bool fuses_norm(const DeltaRuleArgs& args) {
  using enum Quantization;
  const Quantizer& q = args.quantizer;
  const int dim = Heads(args).value_dim;
  return vectors_fit(8, kVectorBytes, dim, args.z, args.norm_weight, args.out) &&
         (q.format == none || q.format == fp8_static || (q.format == fp8_group && dim % q.group_columns == 0));
}

void cuda_recurrent(Context& context, const DeltaRuleArgs& args, bool only_short) {
  const Heads heads(args);
  const int64_t requests = args.lengths.shape[0], spare = args.q_starts ? Requests::kSpare : 0;
  const int cluster = cluster_of(context, heads, requests * heads.key_heads);
  with_16bit_type(args.q.dtype, [&]<class T>() {
    with_state_type<T>(args, [&]<class State>() {
      using Params = RecurrentParams<T, State>;
      const Params params{.batch = Batch(args),
                          .in = Inputs<T>(args),
                          .gates = Gates<T>(args),
                          .states = args.states,
                          .z = args.z,
                          .norm_weight = data_of<const T>(args.norm_weight),
                          .recipe = Recipe(args.out, args.quantizer, args.q.shape[0], heads.width()),
                          .key_heads = Divisor(heads.key_heads),
                          .cluster = Divisor(cluster),
                          .scale = 1 / std::sqrt(static_cast<float>(heads.key_dim)),
                          .eps = static_cast<float>(args.eps),
                          .only_short = only_short};
      auto run = [&]<bool kAligned>() {
        using Block = RecurrentBlock<OwnLaunch, T, State, kAligned>;
        const Grid grid{.blocks = (requests + spare) * heads.key_heads * cluster,
                        .threads = Block::kThreads,
                        .shared_memory = Block::kSharedMemory,
                        .cluster = cluster};
        launch<recurrent_kernel<Block, Params>>(context, grid, params);
      };
      inputs_in_vectors(args, 4) && vectors_fit(4, kVectorBytes, heads.key_dim, args.states)
          ? run.template operator()<true>()
          : run.template operator()<false>();
    });
  });
}

}  // namespace wootz::delta
