// Dot products of a few rows with four others: the micro-kernel of the CPU's GEMM, and of its attention's scores.
//
// Lanes run along K, so a sum's order follows from its length alone, whatever tile it is in.
#pragma once

#include "core/simd.h"

namespace wootz::simd {
inline namespace WOOTZ_ISA {

/// What values are multiplied as, if T holds all of them exactly.
#ifdef __AVX512BF16__
template <class T>
using OperandFor = std::conditional_t<std::is_same_v<T, BFloat16>, BFloat16, float>;
#else
template <class T>
using OperandFor = float;
#endif

/// The columns in a register of operands.
template <class Operand>
inline constexpr int kColumns = sizeof(Vector) / sizeof(Operand);

/// A register of operands, from a row that has `count` columns left, and then zeros.
template <class Operand, class T>
Vector operands(const T* from, int64_t count) {
  if (std::is_same_v<T, Operand> && count >= kColumns<Operand>) return load<Vector>(from);
#ifdef __AVX512BF16__
  if constexpr (sizeof(Operand) == 2) {
    return bit_cast<Vector>(_mm512_cvtne2ps_pbh(upcast(from + kLanes, count - kLanes), upcast(from, count)));
  }
#endif
  return upcast(from, count);
}

/// Copies a row, and pads it with zeros to `padded` columns, which are whole registers.
template <class Operand, class T>
void pack_row(Operand* to, const T* from, int64_t count, int64_t padded) {
  for (int64_t i = 0; i < padded; i += kColumns<Operand>) store(to + i, operands<Operand>(from + i, count - i));
}

/// Adds the products of two registers. bfloat16 takes subnormals for zeros.
template <class Operand>
Vector multiply_add(Vector a, Vector b, Vector acc) {
#ifdef __AVX512BF16__
  if constexpr (sizeof(Operand) == 2) return _mm512_dpbf16_ps(acc, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
#endif
  return fma(a, b, acc);
}

/// The most rows of a tile, whose four sums each then fill the registers.
inline constexpr int kTileRows = kRegisters == 32 ? 6 : 3;

/// Calls `body.operator()<kRows>(first)` for tiles that cover so many rows.
template <int kRows = kTileRows, class Body>
void for_tiles(int64_t first, int64_t end, Body body) {
  for (; first + kRows <= end; first += kRows) body.template operator()<kRows>(first);
  if constexpr (kRows > 1) for_tiles<kRows == 6 ? 4 : kRows / 2>(first, end, body);
}

/// out[i][j] is row i of `a` times row j of `b`, which has four. Their rows are `length` long and `pitch` apart.
template <int kRows, class Operand>
void dots(float* out, int64_t out_pitch, const Operand* a, const Operand* b, int64_t length, int64_t pitch) {
  Vector acc[kRows][4];
  unrolled<4 * kRows>([&](auto i) { acc[i / 4][i % 4] = Vector{}; });
  for (int64_t at = 0; at < length; at += kColumns<Operand>) {
    Vector left[kRows];
    unrolled<kRows>([&](auto i) { left[i] = load<Vector>(a + i * pitch + at); });
    unrolled<4>([&](auto j) {
      const auto right = load<Vector>(b + j * pitch + at);
      unrolled<kRows>([&](auto i) { acc[i][j] = multiply_add<Operand>(left[i], right, acc[i][j]); });
    });
  }
  unrolled<kRows>([&](auto i) { store(out + i * out_pitch, sums(acc[i])); });
}

}  // namespace WOOTZ_ISA
}  // namespace wootz::simd
