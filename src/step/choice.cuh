// Routing as a phase. Each block receives all the router's logits, and chooses the experts for itself.
#pragma once

#include "ops/route/token_router.cuh"
#include "step/roles.cuh"

namespace wootz::persistent {

WOOTZ_DEVICE void run(Producer& p, const ChoicePhase& r) {
  // At half of memory's rate, so that hand-overs do not queue behind it.
  constexpr int kChunkBytes = 4 * kKiB, kPaceCycles = 600;
  for (const auto [data, bytes] : r.ahead) {
#pragma unroll 1
    for (int at = p.block * kChunkBytes; at < bytes && !p.has_been_overtaken(); at += p.blocks * kChunkBytes) {
      const uint32_t start = clock();
      p.prefetch(data + at, min(kChunkBytes, bytes - at));
      while (uint32_t(clock()) - start < kPaceCycles) __nanosleep(64);
    }
  }
  const auto& next = *reinterpret_cast<const GemmPhase*>(&r + 1);
  warm_parameters(next), warm_parameters(next.rows());  // Memory idles until that has begun.
  p.await_choices();
}

/// By one warp, whose lanes have kOwn experts each.
template <int kOwn = 4>
WOOTZ_DEVICE void choose(const Role& role, const ChoicePhase& r) {
  if constexpr (kOwn * kWarp < kMostExperts) {
    if (r.router.experts > kOwn * kWarp) return choose<2 * kOwn>(role, r);
  }
  const SharedAddress memory = role.memory + role.s.router_offset;
  float* const logits = &shared<float>(memory);
  Choices& choices = role.choices();
  Router router = r.router;
  router.logits = {logits, DType::float32}, router.ids.data = choices.ids, router.weights.data = choices.weights;
  if (router.shared_logits) router.shared_logits = {logits + r.shared_logit, DType::float32};

#pragma unroll 1
  for (int first = 0; first < r.rows; first += kOwn * kWarp) {
    const int own = first + role.lane;
    Letter<1> letters[kOwn];
    for (int i = 0; i < kOwn; ++i) letters[i] = {own + i * kWarp < r.rows, r.logits + own + i * kWarp};
    receive(letters);
    for (int i = 0; i < kOwn; ++i) logits[own + i * kWarp] = letters[i].template as<float>();
  }
  __syncwarp();
  using Scratch = typename TokenRouter<kOwn>::Scratch;
  TokenRouter<kOwn>(router, shared<Scratch>(memory + 2 * kMostExperts * sizeof(float))).run(0, r.group_size);
  if (r.slots == router.top_k) return;

  __syncwarp();
  const float shared_weight = router.shared_logits ? choices.weights[router.top_k] : 1;
  __syncwarp();
  if (const int slot = router.top_k + role.lane; slot < r.slots)
    choices.ids[slot] = r.routed + role.lane, choices.weights[slot] = shared_weight;
}

template <class T>
WOOTZ_DEVICE void run(Consumer<T>& c, const ChoicePhase& r) {
  if (c.warp == 0) choose(c, r);
  c.await_choices();
}

template <class T>
WOOTZ_DEVICE void run(Finisher<T>& f, const ChoicePhase&) {
  f.await_choices();
}

}  // namespace wootz::persistent
