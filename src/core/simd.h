// The CPU's vectors, for files named simd_*.cpp, which are compiled once for each `Isa`, as WOOTZ_ISA.
//
// Arithmetic is by the compiler's vector extension. Intrinsics are only for what that cannot say, or says slowly.
#pragma once

#include <array>
#include <cstring>
#include <new>
#include <utility>

#include "core/isa.h"
#include "core/numbers.h"

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512VL__)
#define WOOTZ_X86(name) _mm512_##name
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define WOOTZ_X86(name) _mm256_##name
#endif

#ifdef WOOTZ_X86
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 says so of its own intrinsics.
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace wootz::simd {
inline namespace WOOTZ_ISA {

inline constexpr Isa kIsa = Isa::WOOTZ_ISA;

#ifdef WOOTZ_X86
inline constexpr int kLanes = sizeof(WOOTZ_X86(setzero_ps)()) / sizeof(float), kRegisters = 2 * kLanes;
#elif defined(__aarch64__)
inline constexpr int kLanes = 4, kRegisters = 32;
#else
inline constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vector = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Quad = float __attribute__((vector_size(16)));

/// Calls `body(i)` for each i under kCount, as a constant.
template <int kCount, class Body>
void unrolled(Body body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) { (body(std::integral_constant<int, kIndex>{}), ...); }
  (std::make_integer_sequence<int, kCount>{});
}

/// `of(lane)` in each lane.
template <class V = Words, class Of>
V lanes(Of of) {
  using Lane = std::remove_reference_t<decltype(V{}[0])>;
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) { return V{static_cast<Lane>(of(kLane))...}; }
  (std::make_integer_sequence<int, sizeof(V) / sizeof(Lane)>{});
}

inline Words iota() {
  return lanes([](int lane) { return lane; });
}

inline Vector splat(float value) {
  return lanes<Vector>([=](int) { return value; });
}

/// From any address.
template <class V>
V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
void store(void* to, V value) {
  std::memcpy(to, &value, sizeof(V));
}

/// The lanes of `b` are numbered after those of `a`.
template <class V>
V shuffle(V a, V b, Words from) {
#ifdef __clang__
  return lanes<V>([&](int lane) { return (from[lane] < kLanes ? a : b)[from[lane] % kLanes]; });
#else
  return __builtin_shuffle(a, b, from);
#endif
}

/// Lane i has `array[index ^ others[i]]`. The array is whole vectors, and `others` are under kLanes.
inline Words load_near(const void* array, unsigned index, Words others) {
  const auto words = load<Words>(static_cast<const Words*>(array) + index / kLanes);
  return shuffle(words, words, others ^ index % kLanes);
}

/// Runs of kRun lanes from `a` and `b` in turn.
template <int kRun, class V>
std::array<V, 2> zip(V a, V b) {
  const Words from = lanes([](int lane) { return lane / kRun % 2 * kLanes + lane / kRun / 2 * kRun + lane % kRun; });
  if constexpr (kRun == kLanes) return {a, b};
  return {shuffle(a, b, from), shuffle(a, b, from + kLanes / 2)};
}

inline Halves half_of(Words words, int half) {
#ifdef __AVX512F__  // GCC would pass them through memory.
  const auto wide = bit_cast<__m512i>(words);
  return bit_cast<Halves>(half ? _mm512_extracti64x4_epi64(wide, 1) : _mm512_castsi512_si256(wide));
#elif defined(__AVX2__)
  const auto wide = bit_cast<__m256i>(words);
  return bit_cast<Halves>(half ? _mm256_extracti128_si256(wide, 1) : _mm256_castsi256_si128(wide));
#else
  return bit_cast<std::array<Halves, 2> >(words)[half];
#endif
}

/// A shuffle of the halves of words, whose indices wrap around.
inline Words look_up(Words table, Words indices) {
  using Entries = uint16_t __attribute__((vector_size(sizeof(Words))));
  const auto entries = bit_cast<Entries>(table), from = bit_cast<Entries>(indices);
#ifdef __clang__
  return bit_cast<Words>(lanes<Entries>([&](int lane) { return entries[from[lane] % (2 * kLanes)]; }));
#else
  return bit_cast<Words>(__builtin_shuffle(entries, from));
#endif
}

/// The even lanes and the odd ones.
inline std::array<Vector, 2> unzip(Vector a, Vector b) {
  return {shuffle(a, b, 2 * iota()), shuffle(a, b, 2 * iota() + 1)};
}

/// a * b + c. It is rounded alike wherever it is used, which the compiler's own contractions are not.
inline Vector fma(Vector a, Vector b, Vector c) {
#ifdef WOOTZ_X86
  return WOOTZ_X86(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

/// `a` if either is NaN.
inline Vector max(Vector a, Vector b) { return b > a ? b : a; }

/// Joins the lanes that are equal modulo kKept, and repeats the results.
template <int kKept = 1, int kApart = kLanes / 2, class Join>
Vector reduce(Vector v, Join join) {
  if constexpr (kApart < kKept) {
    return v;
  } else {
    return reduce<kKept, kApart / 2>(join(v, shuffle(v, v, iota() ^ kApart)), join);
  }
}

/// The sum of each of four vectors, all in the same order.
inline Quad sums(const Vector (&v)[4]) {
  // Within each four lanes, as x86's shuffles are cheapest.
  auto fold = [](Vector a, Vector b, auto pick) {
    const Words from = lanes([=](int lane) { return lane / 4 * 4 + pick(lane % 4); });
    return shuffle(a, b, from) + shuffle(a, b, from + 2);
  };
  auto singly = [](int lane) { return lane % 2 * kLanes + lane / 2; };
  auto by_twos = [](int lane) { return lane / 2 * kLanes + lane % 2; };
  const Vector all = reduce<4>(fold(fold(v[0], v[1], singly), fold(v[2], v[3], singly), by_twos), std::plus{});
  return Quad{all[0], all[1], all[2], all[3]};
}

/// To a unit in the last place. It is 0 where the result would be subnormal.
inline Vector exp2(Vector x) {
  // Adding this leaves the nearest integer, plus float32's bias, in the lowest bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  x = max(x > 128 ? splat(128) : x, splat(-127));
  const Vector whole = x + kRounder, fraction = x - (whole - kRounder);
  Vector power = splat(1.53707049e-4f);
  for (const float coefficient : {1.33998482e-3f, 9.61837359e-3f, 0.0555032901f, 0.240226477f, 0.693147182f, 1.f})
    power = fma(power, fraction, splat(coefficient));
  return power * bit_cast<Vector>(bit_cast<Words>(whole) << 23);
}

// Conversions. They give the bits of those in numbers.h, but for the payload of a NaN.

#ifdef WOOTZ_X86
using X86Halves = long long __attribute__((vector_size(sizeof(Halves))));
#endif

inline Vector from_float16(Halves bits) {
#ifdef WOOTZ_X86
  return WOOTZ_X86(cvtph_ps)(bit_cast<X86Halves>(bits));
#elif defined(__aarch64__)
  return vcvt_f32_f16(bit_cast<float16x4_t>(bits));
#else
  const Words wide = __builtin_convertvector(bits, Words), code = (wide & 0x7FFF) << 13, normal = code + (112 << 23);
  const Vector subnormal = bit_cast<Vector>(normal + (1 << 23)) - 0x1p-14f;
  const Words magnitude = code < 1 << 23 ? bit_cast<Words>(subnormal) : code < 31 << 23 ? normal : code | 255 << 23;
  return bit_cast<Vector>(magnitude | wide >> 15 << 31);
#endif
}

template <class T>
Vector upcast_bits(Halves bits) {
  if constexpr (std::is_same_v<T, Float16>) return from_float16(bits);
#ifdef WOOTZ_X86
  return bit_cast<Vector>(bit_cast<Words>(WOOTZ_X86(cvtepu16_epi32)(bit_cast<X86Halves>(bits))) << 16);
#else
  return bit_cast<Vector>(__builtin_convertvector(bits, Words) << 16);
#endif
}

/// kLanes values.
template <class T>
Vector upcast(const T* from) {
  return upcast_bits<T>(load<Halves>(from));
}

inline Vector upcast(const float* from) { return load<Vector>(from); }

inline Vector upcast(const E4M3* from) {
  // As a float16 a code is 256 times smaller, once the sign's copy is out of the exponent. NaN's carry leaves it set.
  const Halves bits = lanes<Halves>([&](int lane) { return static_cast<int8_t>(from[lane].bits); }) << 7;
  return from_float16(bits ^ ((bits + 0x80) & 0x4000)) * 256;
}

/// The first `count` of them, and then zeros.
template <class T>
Vector upcast(const T* from, int64_t count) {
  if (count >= kLanes) [[likely]]
    return upcast(from);
  T padded[kLanes] = {};
  for (int64_t i = 0; i < count; ++i) padded[i] = from[i];
  return upcast(padded);
}

/// In the lower half of each word.
inline Words to_bfloat16(Vector v) {
  const Words wide = bit_cast<Words>(v), narrow = (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  return v == v ? narrow : 0x7FFF;  // NOLINT(misc-redundant-expression)
}

template <class T>
void downcast(T* to, Vector v) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    store(to, __builtin_convertvector(to_bfloat16(v), Halves));
#ifdef WOOTZ_X86
  } else if constexpr (std::is_same_v<T, Float16>) {
    store(to, WOOTZ_X86(cvtps_ph)(v, _MM_FROUND_TO_NEAREST_INT));
#endif
  } else {
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = T(v[lane]);
  }
}

template <class T>
void downcast(T* to, Vector v, int64_t count) {
  if (count >= kLanes) [[likely]]
    return downcast(to, v);
  for (int64_t i = 0; i < count; ++i) to[i] = T(v[i]);
}

/// Rounded to T, as floats again.
template <class T>
Vector rounded(Vector v) {
  if constexpr (std::is_same_v<T, BFloat16>) return bit_cast<Vector>(to_bfloat16(v) << 16);
  T narrow[kLanes];
  return downcast(narrow, v), upcast(narrow);
}

/// Scratch that begins on a cache line.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : data_(static_cast<T*>(::operator new(count * sizeof(T), kLine))) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { ::operator delete(data_, kLine); }

  T* operator+(int64_t offset) const { return data_ + offset; }
  T& operator[](int64_t index) const { return data_[index]; }

 private:
  static constexpr std::align_val_t kLine{64};
  T* data_;
};

}  // namespace WOOTZ_ISA
}  // namespace wootz::simd
