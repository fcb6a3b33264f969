// Routing as a phase. Each block receives all the router's logits, and its finisher chooses the experts.
#pragma once

#include "device/prefetch.cuh"
#include "ops/route/token_router.cuh"
#include "step/input.cuh"

namespace wootz::persistent {

WOOTZ_DEVICE const GemmPhase& first_gemm(const ChoicePhase& r) { return *reinterpret_cast<const GemmPhase*>(&r + 1); }

WOOTZ_DEVICE void run(Producer& p, const ChoicePhase& r) {
  // At half of memory's rate, so that hand-overs do not queue behind it.
  prefetch_paced(r.ahead, r.ahead_bytes, 4 * kKiB, p.block, p.blocks, [&] { return p.has_been_overtaken(); });
  warm_parameters(first_gemm(r)), warm_parameters(first_gemm(r).rows());  // Memory idles until that has begun.
  p.await_choices();
}

/// They round x meanwhile.
template <class T>
WOOTZ_DEVICE void run(Consumer<T>& c, const ChoicePhase& r) {
  if (const GemmPhase& next = first_gemm(r); next.rounds())
    round_x(c, next.rows(), next.rows().rounding.fixed_scale(0));
  c.await_choices();
}

/// Its lanes have kOwn experts each.
template <class T, int kOwn = 4>
WOOTZ_DEVICE void run(Finisher<T>& f, const ChoicePhase& r) {
  if constexpr (kOwn * kWarp < kMostExperts) {
    if (r.router.experts > kOwn * kWarp) return run<T, 2 * kOwn>(f, r);
  }
  const SharedAddress memory = f.memory + f.s.router_offset;
  float* const logits = &shared<float>(memory);
  Choices& choices = f.choices();
  Router own = r.router;
  own.logits = {logits, DType::float32}, own.ids.data = choices.ids, own.weights.data = choices.weights;
  if (own.shared_logits) own.shared_logits = {logits + kMostExperts, DType::float32};
  using Scratch = typename TokenRouter<kOwn>::Scratch;
  TokenRouter<kOwn> router(own, shared<Scratch>(memory + kMostLogits * sizeof(float)), 0);

  Letter<1> letters[kOwn + 1];
  for (int i = 0; i <= kOwn; ++i) {
    const int row = i < kOwn ? i * kWarp + f.lane : r.shared_logit;
    letters[i] = {row < r.rows, r.logits + row};
  }
  receive(letters);
  for (int i = 0; i < kOwn; ++i) logits[i * kWarp + f.lane] = letters[i].template as<float>();
  if (f.lane == 0) logits[kMostExperts] = letters[kOwn].template as<float>();
  const int shared_slot = own.top_k + f.lane;
  if (shared_slot < r.slots) choices.ids[shared_slot] = r.routed + f.lane;
  __syncwarp();
  router.choose(r.group_size);
  f.await_choices();

  router.weigh();
  __syncwarp();
  const float shared_weight = own.shared_logits ? choices.weights[own.top_k] : 1;
  __syncwarp();
  if (shared_slot < r.slots) choices.weights[shared_slot] = shared_weight;
  __syncwarp();
  f.publish_weights();
}

}  // namespace wootz::persistent
