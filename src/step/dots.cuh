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

/// Two rows go at once, as the first pair of a result. A thread multiplies only its own vectors of x.
template <class T>
WOOTZ_DEVICE void run(Consumer<T>& c, const DotsPhase& d) {
  using Values = std::array<T, 8>;
  const int vectors = d.row_bytes / kVectorBytes;
  if (d.x.mail.data) c.sync(), receive_normalized(c, d.x);
#pragma unroll 1
  for (int row = c.block; row < d.rows; row += 2 * c.blocks) {
    const bool has_second = row + c.blocks < d.rows;
    const SharedAddress stages[2] = {c.await_stage(), c.await_stage(has_second)};
    float sums[2][2] = {};
#pragma unroll 1
    for (int vector = threadIdx.x; vector < vectors; vector += kConsumerThreads) {
      const auto x = bit_cast<Values>(uint4(c.x_vector(vector)));
      for (int own = 0; own < 2; ++own) {
        const auto w = bit_cast<Values>(uint4(shared<uint4>(stages[own] + vector * kVectorBytes)));
        for (int i = 0; i < 8; ++i) sums[own][i % 2] = fmaf(float(w[i]), float(x[i]), sums[own][i % 2]);
      }
    }
    const float2 totals = {warp_reduce(sums[0][0] + sums[0][1], Sum{}), warp_reduce(sums[1][0] + sums[1][1], Sum{})};
    c.hand_over([&](SharedAddress to) {
      if (c.lane == 0) shared<float2>(to) = totals;
    });
    c.release_stage();
    if (has_second) c.release_stage();
  }
}

/// The two lanes that have the first pair send a row each.
template <class T>
WOOTZ_DEVICE void run(Finisher<T>& f, const DotsPhase& d) {
#pragma unroll 1
  for (int first = f.block; first < d.rows; first += 2 * f.blocks) {
    const int row = first + (f.lane ? f.blocks : 0);
    const bool sends = f.pair == 0 && row < d.rows;
    float bias = d.bias && sends ? float(bit_cast<T>(d.bias[row])) : 0;
    float* out = d.out + row;
    pin(bias), pin(out);
    const float2 sums = f.take_sums();
    send(sends, out, bit_cast<uint32_t>((f.lane ? sums.y : sums.x) + bias));
  }
}

}  // namespace wootz::persistent
