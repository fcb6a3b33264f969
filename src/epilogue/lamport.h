// Lamport buffers, through which a rank's part of an all-reduce reaches the others. Any epilogue may send it.
//
// Ranks push into each other's buffers, and there is no flag or barrier: a word has arrived when it is no longer
// kEmpty. That is a NaN in every dtype, so senders swap it for another NaN, and no value is lost or can stall a
// receiver. Whoever takes a word empties it. Rounds alternate between a buffer's halves. That is enough, because a rank
// cannot end a round until all have sent in it, and so have ended the one before.
//
// A message lies in panels, of a line of 128 bytes for each token, swizzled as TMA's tiles are. In one shot it goes
// whole to every rank. In two, each panel goes to its owner, who sends the sum to all.
#pragma once

#include <array>

#include "core/divisor.h"
#include "core/view.h"
#include "wootz/collective.h"

namespace wootz {

inline constexpr uint32_t kEmpty = ~0U;

/// Loads and stores that other devices see, and that see theirs. Each word is atomic.
namespace remote {

using Packet = std::array<uint32_t, 4>;

template <size_t kWords>
WOOTZ_INLINE std::array<uint32_t, kWords> load(const void* from) {
  std::array<uint32_t, kWords> w;
#ifdef __CUDA_ARCH__
  if constexpr (kWords == 2) {
    asm volatile("ld.relaxed.sys.global.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from) : "memory");
  } else {
    asm volatile("ld.relaxed.sys.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(from)
                 : "memory");
  }
#else
  for (size_t i = 0; i < kWords; ++i) w[i] = __atomic_load_n(static_cast<const uint32_t*>(from) + i, __ATOMIC_ACQUIRE);
#endif
  return w;
}

WOOTZ_INLINE void store(void* to, uint32_t word) {
#ifdef __CUDA_ARCH__
  asm volatile("st.relaxed.sys.global.b32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
#else
  __atomic_store_n(static_cast<uint32_t*>(to), word, __ATOMIC_RELEASE);
#endif
}

WOOTZ_INLINE void store(void* to, const Packet& w) {
#ifdef __CUDA_ARCH__
  asm volatile("st.relaxed.sys.global.v4.b32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
               : "memory");
#else
  for (size_t i = 0; i < w.size(); ++i) store(static_cast<uint32_t*>(to) + i, w[i]);
#endif
}

}  // namespace remote

WOOTZ_INLINE uint32_t never_empty(uint32_t word) { return word < kEmpty ? word : kEmpty - 1; }

WOOTZ_INLINE remote::Packet never_empty(remote::Packet packet) {
  for (uint32_t& word : packet) word = never_empty(word);
  return packet;
}

/// The start of a rank's buffer. It is kept on the device, so that a captured graph sees each round's.
struct Round {
  /// The blocks of a round's last kernel take so much off `count` between them, each when it is done.
  static constexpr uint32_t kStep = 1 << 16;

  uint32_t count, health;

  WOOTZ_INLINE bool failed() const { return health != kEmpty; }
};

struct LamportBuffer {
  static constexpr int kLineBytes = 128, kHeaderBytes = kLineBytes;

  char* buffers[kMaxRanks] = {};
  int rank = 0, ranks = 0;
  int half_bytes = 0, panel_bytes = 0;
  int slot_bytes = 0;  ///< A half has a slot for each sender, and after those any second shot.
  bool two_shot = false;
  Divisor owners;

  /// For the part of a checked all-reduce. Without one it is false.
  explicit LamportBuffer(const AllReduceArgs* args = nullptr);

  WOOTZ_INLINE explicit operator bool() const { return ranks != 0; }

  /// After the PDL wait.
  WOOTZ_INLINE Round round() const { return bit_cast<Round>(remote::load<2>(buffers[rank])); }

  WOOTZ_INLINE int half(Round round) const { return kHeaderBytes + (round.count & Round::kStep ? 0 : half_bytes); }

  WOOTZ_INLINE int slot(Round round, int sender, int panel) const {
    return half(round) + sender * slot_bytes + (two_shot ? panel / owners : panel) * panel_bytes;
  }

  WOOTZ_INLINE static int within_panel(int token, int byte) {
    return token * kLineBytes + (byte % kLineBytes ^ (token & 7) * 16);
  }

  /// Calls `visit(address)` for each place that this rank's part of a panel goes to. After a failure there is none.
  template <class Visit>
  WOOTZ_INLINE void for_each_copy(Round round, int panel, Visit visit) const {
    if (round.failed()) return;
    const int offset = slot(round, rank, panel);
    if (two_shot) return visit(buffers[panel % owners] + offset);
    for_each_buffer([&](char* buffer) { visit(buffer + offset); });
  }

  /// Starting from the next rank's, so that not all write to the same at once.
  template <class Visit>
  WOOTZ_INLINE void for_each_buffer(Visit visit) const {
#pragma unroll 1
    for (int to = rank + 1; to <= rank + ranks; ++to) visit(buffers[to < ranks ? to : to - ranks]);
  }

  /// A word or a packet, from `byte` of a token's row on.
  template <class Unit>
  WOOTZ_INLINE void send(Round round, int token, int byte, Unit unit) const {
    unit = never_empty(unit);
    for_each_copy(round, byte / kLineBytes, [&](char* to) { remote::store(to + within_panel(token, byte), unit); });
  }
};

}  // namespace wootz
