// How a block's consumers come by a phase's x. Each thread has every so many vectors of it, through all the steps.
#pragma once

#include "epilogue/norm.h"
#include "epilogue/rounding.cuh"
#include "step/roles.cuh"

namespace wootz::persistent {

WOOTZ_DEVICE int own_vector(int i) { return threadIdx.x + i * kConsumerThreads; }

/// The vectors of the hidden states that a thread may have.
inline constexpr int kMostKept = kMostNormalizedColumns / 8 / kConsumerThreads;

/// Calls `body.operator()<kKept>()` with as many as it has. Every instruction on them is on the critical path.
template <int kKept = 1, class Body>
WOOTZ_DEVICE void with_kept(const Mail& mail, Body body) {
  if constexpr (kKept < kMostKept) {
    if (mail.bytes > kKept * kConsumerThreads * kVectorBytes) return with_kept<kKept + 1>(mail, body);
  }
  body.template operator()<kKept>();
}

/// A thread's share of a row as wide as the hidden states, with zeros past its end.
template <class T, int kKept>
struct Kept {
  using Values = std::array<T, 8>;
  uint4 vectors[kKept];

  WOOTZ_DEVICE static Kept load(const char* row, int bytes) {
    Kept own;
    for (int i = 0; i < kKept; ++i)
      own.vectors[i] = load_vector_if(own_vector(i) * kVectorBytes < bytes, row + own_vector(i) * kVectorBytes, 0);
    return own;
  }

  WOOTZ_DEVICE static Kept receive(const Mail mail) {
    Letter<4> terms[Mail::kMostTerms][kKept];
    for (int i = 0; i < kKept; ++i) {
      const int byte = own_vector(i) * kVectorBytes;
      for (int term = 0; term < Mail::kMostTerms; ++term)
        terms[term][i] = {byte < mail.bytes && term < mail.terms, mail.data + term * mail.bytes + byte};
    }
    persistent::receive(terms[0], terms[1], terms[2]);
    Kept own;
    for (int i = 0; i < kKept; ++i) own.vectors[i] = add_terms<T>(terms[0][i], terms[1][i], terms[2][i]);
    return own;
  }

  /// Keeps the compiler from parting its values any sooner, which would take twice the registers.
  WOOTZ_DEVICE void hold() {
    for (uint4& vector : vectors) pin(vector.x), pin(vector.y), pin(vector.z), pin(vector.w);
  }

  WOOTZ_DEVICE float at(int i, int j) const { return float(bit_cast<Values>(vectors[i])[j]); }

  /// By all consumers. Two norms between the same two barriers take different `turn`s.
  WOOTZ_DEVICE void normalize(const Consumer<T>& c, const Kept& weights, const Norm& norm, int turn = 0) {
    Squares squares;
    for (const uint4& vector : vectors) squares.add<8>(bit_cast<Values>(vector));
    float(&of_warps)[kConsumers] = c.statistics().squares[turn];
    const float own = warp_reduce(squares.sum(), Sum{});
    if (c.lane == 0) of_warps[c.warp] = own;
    c.sync();
    static_assert(kConsumers == 8);
    const float4 a = reinterpret_cast<float4*>(of_warps)[0], b = reinterpret_cast<float4*>(of_warps)[1];
    const float total = ((a.x + b.x) + (a.y + b.y)) + ((a.z + b.z) + (a.w + b.w));
    const float scale = rsqrtf(total * norm.inverse_width + norm.eps);
    for (int i = 0; i < kKept; ++i)
      vectors[i] = make_vector<T>([&](int j) { return at(i, j) * scale * (weights.at(i, j) + norm.offset); });
  }

  WOOTZ_DEVICE void store_as_x(const Consumer<T>& c, int bytes) const {
    for (int i = 0; i < kKept; ++i) {
      if (own_vector(i) * kVectorBytes < bytes) c.x_vector(own_vector(i)) = vectors[i];
    }
  }
};

/// It is at hand before the wait for what it will normalise.
WOOTZ_DEVICE Norm pinned(Norm norm) { return pin(norm.inverse_width), pin(norm.eps), pin(norm.offset), norm; }

template <class T>
WOOTZ_DEVICE void receive_plain(const Consumer<T>& c, const Mail& mail) {
  constexpr int kBatch = 8;
  const int vectors = mail.bytes / kVectorBytes;
#pragma unroll 1
  for (int first = 0; first < vectors; first += kBatch * kConsumerThreads) {
    const char* own = mail.data + (first + threadIdx.x) * kVectorBytes;
    Letter<4> letters[kBatch];
    for (int i = 0; i < kBatch; ++i)
      letters[i] = {first + own_vector(i) < vectors, own + i * kConsumerThreads * kVectorBytes};
    receive(letters);
    for (int i = 0; i < kBatch; ++i) {
      if (first + own_vector(i) < vectors) c.x_vector(first + own_vector(i)) = letters[i].template as<uint4>();
    }
  }
}

/// By all consumers, once they are done with the last x. They must meet before they use each other's vectors.
template <class T>
WOOTZ_DEVICE void receive_normalized(const Consumer<T>& c, const Input& input) {
  with_kept(input.mail, [&]<int kKept>() {
    const Norm norm = pinned(input.norm);
    const auto weights = Kept<T, kKept>::load(norm.weight, input.mail.bytes);
    auto x = Kept<T, kKept>::receive(input.mail);
    x.normalize(c, weights, norm);
    x.store_as_x(c, input.mail.bytes);
  });
}

/// Likewise, whatever it is.
template <class T>
WOOTZ_DEVICE void receive_x(const Consumer<T>& c, const Input& input) {
  if (!input.mail.data) return;
  c.sync();
  input.norm.weight ? receive_normalized(c, input) : receive_plain(c, input.mail);
}

/// Makes FP8 codes of x, with a scale for each K block. `fixed` is the first expert's, if it is given.
template <class T>
WOOTZ_DEVICE void round_x(const Consumer<T>& c, const RowMajor& r, float fixed) {
  constexpr int kBlockLanes = kFp8BlockK / RowVector::kValues;
  constexpr DType kDType = kIsFloat16<T> ? DType::float16 : DType::bfloat16;
  const Rounding rounding = r.rounding;
  const int vectors = r.x_vectors;
  // Half a warp has a K block, and may repeat the last.
  auto for_each_vector = [&](auto visit) {
#pragma unroll 2
    for (int first = c.warp * kWarp; first < vectors; first += kConsumerThreads) {
      const bool own = first + c.lane < vectors;
      const int vector = first + c.lane - (own ? 0 : kBlockLanes);
      visit(own, vector, RowVector(c.x_vector(vector), kDType));
    }
  };

  uint32_t(&largest)[kMostSlots] = c.statistics().largest;
  if (rounding.measures()) {
    if (threadIdx.x < kMostSlots) largest[threadIdx.x] = 0;
    c.sync();
    for_each_vector([&](bool, int vector, const RowVector& values) {
      const float most = warp_reduce<kBlockLanes>(values.largest(), Max{});
      if (c.lane % kBlockLanes == 0) atomicMax(largest + vector / r.slot_vectors, bit_cast<uint32_t>(most));
    });
    c.sync();
  }
  for_each_vector([&](bool own, int vector, const RowVector& values) {
    float scale = fixed;
    if (rounding.measures()) {
      scale = rounding.measured_scale(bit_cast<float>(largest[vector / r.slot_vectors]));
    } else if (rounding.fixed_stride) {
      scale = rounding.fixed_scale(max(c.choices().ids[vector / r.slot_vectors], 0));
    }
    const uint2 codes = values.to_fp8(rounding, scale);
    __syncwarp();
    const int k_block = vector / kBlockLanes, eight = vector % kBlockLanes;
    if (own) shared<uint2>(c.x() + swizzled(2 * k_block, eight / 2) + eight % 2 * sizeof(codes)) = codes;
    if (own) c.x_scale(k_block) = scale;
  });
  publish_shared();
}

// A branch as a phase. Every block does all of it, and the first passes the hidden states on.

WOOTZ_DEVICE void run(Producer& p, const BranchPhase& b) {
  if (p.block > 0) return;
  p.prefetch(b.branch.norm.weight, b.hidden.bytes), p.prefetch(b.weight, b.hidden.bytes);
  if (b.scale) prefetch_line(b.scale);
}

template <class T>
WOOTZ_DEVICE void run(Consumer<T>& c, const BranchPhase& b) {
  c.sync();  // All are done with x.
  with_kept(b.hidden, [&]<int kKept>() {
    using Row = Kept<T, kKept>;
    const int bytes = b.hidden.bytes;
    const Norm norm = pinned(b.branch.norm);
    const Row branch_weights = Row::load(norm.weight, bytes);
    const float scale = b.scale ? float(bit_cast<T>(*b.scale)) : 1;
    Row hidden = Row::receive(b.hidden), branch = Row::receive(b.branch.mail);
    const Row weights = Row::load(b.weight, bytes);  // No sooner, for want of registers.
    branch.normalize(c, branch_weights, norm);
    hidden.hold();
    for (int i = 0; i < kKept; ++i) {
      hidden.vectors[i] = make_vector<T>([&](int j) { return rounded<T>(hidden.at(i, j) + branch.at(i, j)) * scale; });
      const int byte = own_vector(i) * kVectorBytes;
      if (byte >= bytes) hidden.vectors[i] = {};
      send(c.block == 0 && byte < bytes, b.out + byte, hidden.vectors[i]);
    }
    hidden.normalize(c, weights, norm, /*turn=*/1);
    hidden.store_as_x(c, bytes);
  });
}

template <class T>
WOOTZ_DEVICE void run(Finisher<T>&, const BranchPhase&) {}

}  // namespace wootz::persistent
