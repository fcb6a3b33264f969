// `mma.sync` on 16-bit values, and the arithmetic on pairs of them that feeds it.
//
// Lane 4 * g + t holds, two values to a register:
//   A, 16 x 16: rows g, g + 8, g, g + 8 at columns 2t, 2t, 2t + 8, 2t + 8 and the next
//   B, 16 x 8:  column g at rows 2t, 2t + 8 and the next
//   C, 16 x 8:  in four floats, row g and then row g + 8 at columns 2t and 2t + 1
#pragma once

#include <type_traits>

#include "core/numbers.h"
#include "device/shared.cuh"
#include "wootz/tensor.h"

namespace wootz {

template <class T>
inline constexpr bool kIsFloat16 = std::is_same_v<T, Float16>;

/// c += a b
template <class T>
WOOTZ_DEVICE void mma(float* c, const uint4& a, uint32_t b0, uint32_t b1) {
#define WOOTZ_MMA(type)                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (kIsFloat16<T>) {
    WOOTZ_MMA("f16");
  } else {
    WOOTZ_MMA("bf16");
  }
#undef WOOTZ_MMA
}

/// Loads four 8 x 8 matrices. Lane 8 * m + r gives the address of row r of matrix m.
WOOTZ_DEVICE uint4 load_matrices(SharedAddress row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row)
               : "memory");
  return m;
}

WOOTZ_DEVICE uint4 load_matrices_transposed(SharedAddress row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row)
               : "memory");
  return m;
}

/// An 8 x 8 matrix, which lies as a quarter of A does.
WOOTZ_DEVICE uint32_t transposed(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

/// The inverse of `load_matrices`, or of `load_matrices_transposed`.
template <bool kTransposed = false>
WOOTZ_DEVICE void store_matrices(SharedAddress row, const uint32_t (&m)[4]) {
#if __CUDA_ARCH__ >= 900
#define WOOTZ_STORE(how)                                                                 \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" how ".shared.b16 [%0], {%1, %2, %3, %4};" \
               :                                                                         \
               : "r"(row), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])                    \
               : "memory")
  if constexpr (kTransposed) {
    WOOTZ_STORE(".trans");
  } else {
    WOOTZ_STORE("");
  }
#undef WOOTZ_STORE
#else
  for (int i = 0; i < 4; ++i) {
    const SharedAddress own_row = __shfl_sync(~0U, row, 8 * i + lane_index() / 4);
    shared<uint32_t>(own_row + lane_index() % 4 * 4) = kTransposed ? transposed(m[i]) : m[i];
  }
#endif
}

template <class T>
WOOTZ_DEVICE uint32_t make_pair(float low, float high) {
  uint32_t pair;
  if constexpr (kIsFloat16<T>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

WOOTZ_DEVICE uint32_t make_pair(DType dtype, float low, float high) {
  return dtype == DType::float16 ? make_pair<Float16>(low, high) : make_pair<BFloat16>(low, high);
}

/// 2^x in one instruction. Subnormal results become 0.
WOOTZ_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

WOOTZ_DEVICE uint16_t make_e4m3_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return E4M3(low).bits | E4M3(high).bits << 8;
#endif
}

/// `value(0)` to `value(7)`, rounded to T.
template <class T, class Value>
WOOTZ_DEVICE uint4 make_vector(Value value) {
  auto pair = [&](int i) { return make_pair<T>(value(i), value(i + 1)); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

/// The FP8 codes of `value(0)` to `value(7)`.
template <class Value>
WOOTZ_DEVICE uint2 make_e4m3_eight(Value value) {
  auto four = [&](int i) -> uint32_t {
    return make_e4m3_pair(value(i), value(i + 1)) | make_e4m3_pair(value(i + 2), value(i + 3)) << 16;
  };
  return {four(0), four(4)};
}

/// Value kWhich of a pair, twice. It costs no instruction as an operand.
template <int kWhich>
WOOTZ_DEVICE uint32_t repeated(uint32_t pair) {
  if constexpr (kWhich == 0) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
  } else {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
  }
  return pair;
}

/// Also two negative zeros, which add nothing to any number.
inline constexpr uint32_t kPairSigns = 0x80008000;

/// a * b + c in bfloat16, rounded once. Subnormals are kept.
WOOTZ_DEVICE uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

/// The greater of each two bfloat16.
WOOTZ_DEVICE uint32_t max_pair(uint32_t a, uint32_t b) {
  asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

/// Both values of `pair` less value kWhich of `terms`, in one instruction. Subnormals are kept.
template <class T, int kWhich>
WOOTZ_DEVICE uint32_t subtract_from_pair(uint32_t pair, uint32_t terms) {
  const uint32_t term = repeated<kWhich>(terms);
  if constexpr (kIsFloat16<T>) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(term));
  } else {
#if __CUDA_ARCH__ >= 900
    asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(term));
#else
    pair = fma_pair(term, 0xBF80BF80, pair);
#endif
  }
  return pair;
}

/// Likewise, times value kWhich of `factors`.
template <class T, int kWhich>
WOOTZ_DEVICE uint32_t scale_pair(uint32_t pair, uint32_t factors) {
  const uint32_t factor = repeated<kWhich>(factors);
  if constexpr (kIsFloat16<T>) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(factor));
  } else {
#if __CUDA_ARCH__ >= 900
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factor));
#else
    pair = fma_pair(pair, factor, kPairSigns);
#endif
  }
  return pair;
}

}  // namespace wootz
