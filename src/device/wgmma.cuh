// Hopper's asynchronous MMA, by a warpgroup: four warps, from one whose index is a multiple of 4.
//
// One instruction adds A (64 rows) times the transpose of B (kN rows), each 32 bytes deep. Warp w holds rows 16w on of
// the accumulators, as a row of `mma.sync` tiles: lane 4g + t has acc[4j + 2h + e] at row g + 8h and column 8j + 2t +
// e.
#pragma once

#include "device/mma.cuh"

namespace wootz::wgmma {

inline constexpr int kRows = 64, kDepthBytes = 32, kWarps = 4, kThreads = kWarps * kWarp;

/// An operand in shared memory: `swizzled` rows of 128 bytes, from a multiple of 1,024.
class Operand {
 public:
  /// One that is read by columns has a panel of such rows for each 64 of them.
  WOOTZ_DEVICE explicit Operand(SharedAddress address, int panel_bytes = 16)
      : low_((address & 0x3FFFF) >> 4 | panel_bytes << 12) {}

  /// Rows of only 32 bytes, in no swizzle: for each 8 of them, their first vectors and then their second.
  WOOTZ_DEVICE static Operand narrow(SharedAddress address) {
    Operand operand(address, 8 * kVectorBytes);
    operand.high_ = 8 * kDepthBytes >> 4;
    return operand;
  }

  /// Further along the rows, or by eights of rows.
  WOOTZ_DEVICE Operand operator+(int bytes) const {
    Operand moved = *this;
    moved.low_ += bytes >> 4;
    return moved;
  }

  WOOTZ_DEVICE void pin() { wootz::pin(low_); }

  WOOTZ_DEVICE uint64_t descriptor() const { return uint64_t{high_} << 32 | low_; }

 private:
  uint32_t low_, high_ = 0x40000040;
};

/// Comes before a batch of `wgmma`, and after whatever else wrote their registers.
WOOTZ_DEVICE void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

WOOTZ_DEVICE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Until only the last kPending batches are under way.
template <int kPending>
WOOTZ_DEVICE void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving uses of the accumulators across `begin` or `wait`.
template <int kCount>
WOOTZ_DEVICE void hold(float (&acc)[kCount]) {
#pragma unroll
  for (float& sum : acc) asm volatile("" : "+f"(sum)::"memory");
}

/// Hands registers from one warpgroup of a block to the others.
template <int kRegisters>
WOOTZ_DEVICE void shrink_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
WOOTZ_DEVICE void grow_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// An instruction spells out each of its registers. These are the lists, by width.
// clang-format off
#define WOOTZ_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                   "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define WOOTZ_ACC_16 WOOTZ_8(0)
#define WOOTZ_ACC_32 WOOTZ_ACC_16, WOOTZ_8(8)
#define WOOTZ_ACC_48 WOOTZ_ACC_32, WOOTZ_8(16)
#define WOOTZ_ACC_64 WOOTZ_ACC_48, WOOTZ_8(24)
#define WOOTZ_ACC_80 WOOTZ_ACC_64, WOOTZ_8(32)
#define WOOTZ_ACC_96 WOOTZ_ACC_80, WOOTZ_8(40)
#define WOOTZ_ACC_112 WOOTZ_ACC_96, WOOTZ_8(48)
#define WOOTZ_ACC_128 WOOTZ_ACC_112, WOOTZ_8(56)
#define WOOTZ_ACC_144 WOOTZ_ACC_128, WOOTZ_8(64)
#define WOOTZ_ACC_160 WOOTZ_ACC_144, WOOTZ_8(72)
#define WOOTZ_ACC_176 WOOTZ_ACC_160, WOOTZ_8(80)
#define WOOTZ_ACC_192 WOOTZ_ACC_176, WOOTZ_8(88)
#define WOOTZ_ACC_208 WOOTZ_ACC_192, WOOTZ_8(96)
#define WOOTZ_ACC_256 WOOTZ_ACC_208, WOOTZ_8(104), WOOTZ_8(112), WOOTZ_8(120)
#define WOOTZ_TEXT_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define WOOTZ_TEXT_32 WOOTZ_TEXT_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define WOOTZ_TEXT_48 WOOTZ_TEXT_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define WOOTZ_TEXT_64 WOOTZ_TEXT_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define WOOTZ_TEXT_80 WOOTZ_TEXT_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define WOOTZ_TEXT_96 WOOTZ_TEXT_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define WOOTZ_TEXT_112 WOOTZ_TEXT_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define WOOTZ_TEXT_128 WOOTZ_TEXT_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define WOOTZ_TEXT_144 WOOTZ_TEXT_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define WOOTZ_TEXT_160 WOOTZ_TEXT_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define WOOTZ_TEXT_176 WOOTZ_TEXT_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define WOOTZ_TEXT_192 WOOTZ_TEXT_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define WOOTZ_TEXT_208 WOOTZ_TEXT_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define WOOTZ_TEXT_256 WOOTZ_TEXT_208 ",%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115" \
                                      ",%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

// Each width, and the numbers of the operands that follow its accumulators.
#define WOOTZ_WIDTHS(X) \
  X(16, 8, 9, 10, 11, 12, 13, 14) X(32, 16, 17, 18, 19, 20, 21, 22) \
  X(48, 24, 25, 26, 27, 28, 29, 30) X(64, 32, 33, 34, 35, 36, 37, 38) \
  X(80, 40, 41, 42, 43, 44, 45, 46) X(96, 48, 49, 50, 51, 52, 53, 54) \
  X(112, 56, 57, 58, 59, 60, 61, 62) X(128, 64, 65, 66, 67, 68, 69, 70) \
  X(144, 72, 73, 74, 75, 76, 77, 78) X(160, 80, 81, 82, 83, 84, 85, 86) \
  X(176, 88, 89, 90, 91, 92, 93, 94) X(192, 96, 97, 98, 99, 100, 101, 102) \
  X(208, 104, 105, 106, 107, 108, 109, 110) X(256, 128, 129, 130, 131, 132, 133, 134)

#define WOOTZ_ISSUE(n, types, operands, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types " {" WOOTZ_TEXT_##n "}, " operands ";" \
               : WOOTZ_ACC_##n : __VA_ARGS__)

/// acc += a b^T, or without kAdd, acc = a b^T. With kByColumns, a 16-bit b is not transposed: it has 16 rows.
template <class T, bool kAdd = true, bool kByColumns = false, int kCount>
WOOTZ_DEVICE void multiply(float (&d)[kCount], Operand a, Operand b) {
#define WOOTZ_INPUTS "l"(a.descriptor()), "l"(b.descriptor()), "n"(int{kAdd}), "n"(int{kByColumns})
#define WOOTZ_OPERANDS(a, b, add) "%" #a ", %" #b ", %" #add ", 1, 1"
#define WOOTZ_WIDTH(n, a, b, add, by, ...) \
  if constexpr (2 * kCount == n) { \
    if constexpr (sizeof(T) == 1) WOOTZ_ISSUE(n, "k32.f32.e4m3.e4m3", WOOTZ_OPERANDS(a, b, add), WOOTZ_INPUTS); \
    else if constexpr (kIsFloat16<T>) WOOTZ_ISSUE(n, "k16.f32.f16.f16", WOOTZ_OPERANDS(a, b, add) ", 0, %" #by, WOOTZ_INPUTS); \
    else WOOTZ_ISSUE(n, "k16.f32.bf16.bf16", WOOTZ_OPERANDS(a, b, add) ", 0, %" #by, WOOTZ_INPUTS); \
  } else
  WOOTZ_WIDTHS(WOOTZ_WIDTH) static_assert(kCount < 0, "this width has no list");
#undef WOOTZ_WIDTH
#undef WOOTZ_OPERANDS
#undef WOOTZ_INPUTS
}

/// With A in registers, as for `mma.sync`. They must not change until the instruction has ended.
template <class T, bool kAdd = true, bool kByColumns = false, int kCount>
WOOTZ_DEVICE void multiply(float (&d)[kCount], const uint4& a, Operand b) {
#define WOOTZ_INPUTS "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b.descriptor()), "n"(int{kAdd}), "n"(int{kByColumns})
#define WOOTZ_OPERANDS(a0, a1, a2, a3, b, add, by) "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #b ", %" #add ", 1, 1, %" #by
#define WOOTZ_WIDTH(n, ...) \
  if constexpr (2 * kCount == n) { \
    if constexpr (kIsFloat16<T>) WOOTZ_ISSUE(n, "k16.f32.f16.f16", WOOTZ_OPERANDS(__VA_ARGS__), WOOTZ_INPUTS); \
    else WOOTZ_ISSUE(n, "k16.f32.bf16.bf16", WOOTZ_OPERANDS(__VA_ARGS__), WOOTZ_INPUTS); \
  } else
  WOOTZ_WIDTHS(WOOTZ_WIDTH) static_assert(kCount < 0, "this width has no list");
#undef WOOTZ_WIDTH
#undef WOOTZ_OPERANDS
#undef WOOTZ_INPUTS
}
// clang-format on

}  // namespace wootz::wgmma
