// Routing as a phase. A block has a row or two of the router's weight. Then each receives all the logits, and chooses
// the experts for itself.
#pragma once

#include "ops/route/token_router.cuh"
#include "step/roles.cuh"

namespace wootz::persistent {

WOOTZ_DEVICE void run(Producer& p, const RoutePhase& r) {
  if (p.block == 0) p.prefetch(r.x.norm_weight, r.x.mail.bytes);
#pragma unroll 1
  for (int row = p.block; row < r.rows; row += p.blocks) {
    p.fill_by_tma(r.x.mail.bytes, [&](SharedAddress stage, Barrier full) {
      copy_bulk(stage, r.weight.row(row), r.x.mail.bytes, full, Eviction::first);
    });
  }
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
  warm_parameters(*reinterpret_cast<const GemmPhase*>(&r + 1));  // Memory idles until that has begun.
  p.await_choices();
}

/// By one warp, whose lanes have kOwn experts each.
template <int kOwn = 4>
WOOTZ_DEVICE void choose(const Role& role, const RoutePhase& r) {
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
WOOTZ_DEVICE void run(Consumer<T>& c, const RoutePhase& r) {
  using Values = std::array<T, 8>;
  const int vectors = r.x.mail.bytes / kVectorBytes;
  c.receive_x(r.x);
#pragma unroll 1
  for (int row = c.block; row < r.rows; row += c.blocks) {
    const SharedAddress stage = c.await_stage();
    float sums[2] = {};
#pragma unroll 1
    for (int vector = threadIdx.x; vector < vectors; vector += kConsumerThreads) {
      const auto w = bit_cast<Values>(uint4(shared<uint4>(stage + vector * kVectorBytes)));
      const auto x = bit_cast<Values>(uint4(c.x_vector(vector)));
      for (int i = 0; i < 8; ++i) sums[i % 2] = fmaf(float(w[i]), float(x[i]), sums[i % 2]);
    }
    const float sum = warp_reduce(sums[0] + sums[1], Sum{});
    c.hand_over([&](SharedAddress to) {
      if (c.lane == 0) shared<float>(to) = sum;
    });
    c.release_stage();
  }
  if (c.warp == 0) choose(c, r);
  c.await_choices();
}

template <class T>
WOOTZ_DEVICE void run(Finisher<T>& f, const RoutePhase& r) {
#pragma unroll 1
  for (int row = f.block; row < r.rows; row += f.blocks) {
    float bias = r.bias ? float(bit_cast<T>(r.bias[row])) : 0;
    float* out = r.logits + row;
    pin(bias), pin(out);
    send(f.lane == 0, out, bit_cast<uint32_t>(f.take_sums().x + bias));
  }
  f.await_choices();
}

}  // namespace wootz::persistent
