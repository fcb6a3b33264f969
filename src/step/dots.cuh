// A small 16-bit weight as a phase: a router's, or the delta rule's gates'. It has too few warp tiles for all the
// blocks, so those take single rows. Every block receives x, which the next GEMM then uses.
#pragma once

#include "step/input.cuh"

namespace wootz::persistent {

WOOTZ_DEVICE void run(Producer& p, const DotsPhase& d) {
  if (p.block == 0) p.prefetch(d.x.norm.weight, d.row_bytes);
#pragma unroll 1
  for (int row = p.block; row < d.rows; row += p.blocks) {
    p.fill_by_tma([&](Producer::Stage stage) { stage.copy(stage.address, d.weight.row(row), d.row_bytes); });
  }
}

/// A thread multiplies only its own vectors of x.
template <class T>
WOOTZ_DEVICE void run(Consumer<T>& c, const DotsPhase& d) {
  using Values = std::array<T, 8>;
  const int vectors = d.row_bytes / kVectorBytes;
  receive_x(c, d.x);
#pragma unroll 1
  for (int row = c.block; row < d.rows; row += c.blocks) {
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
}

template <class T>
WOOTZ_DEVICE void run(Finisher<T>& f, const DotsPhase& d) {
#pragma unroll 1
  for (int row = f.block; row < d.rows; row += f.blocks) {
    float bias = d.bias ? float(bit_cast<T>(d.bias[row])) : 0;
    float* out = d.out + row;
    pin(bias), pin(out);
    send(f.lane == 0, out, bit_cast<uint32_t>(f.take_sums().x + bias));
  }
}

}  // namespace wootz::persistent
