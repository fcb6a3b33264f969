// How results pass between blocks. As in a Lamport buffer, a word has arrived when it is no longer kEmpty, so there is
// no flag, fence or barrier, and no value can stall a reader.
#pragma once

#include <array>

#include "device/mma.cuh"
#include "epilogue/lamport.h"

namespace wootz::persistent {

/// Some seconds' worth. All blocks are resident, so only a fault can make one wait so long.
inline constexpr int kMostPolls = 1 << 24;

WOOTZ_DEVICE void send(bool wanted, void* to, uint32_t word) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.relaxed.gpu.global.b32 [%1], %2; }"
               :
               : "r"(int{wanted}), "l"(to), "r"(never_empty(word))
               : "memory");
}

WOOTZ_DEVICE void send(bool wanted, void* to, float first, float second) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.relaxed.gpu.global.v2.b32 [%1], {%2, %3}; }"
               :
               : "r"(int{wanted}), "l"(to), "r"(never_empty(bit_cast<uint32_t>(first))),
                 "r"(never_empty(bit_cast<uint32_t>(second)))
               : "memory");
}

WOOTZ_DEVICE void send(bool wanted, void* to, uint4 vector) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.relaxed.gpu.global.v4.b32 [%1], {%2, %3, %4, %5}; }"
               :
               : "r"(int{wanted}), "l"(to), "r"(never_empty(vector.x)), "r"(never_empty(vector.y)),
                 "r"(never_empty(vector.z)), "r"(never_empty(vector.w))
               : "memory");
}

/// Other blocks see this thread's earlier stores before any later one. It leaves L1 as it is.
WOOTZ_DEVICE void release_fence() { asm volatile("fence.release.gpu;" ::: "memory"); }

/// One word or four that a thread waits for.
template <int kWords>
class Letter {
 public:
  Letter() = default;

  /// One that is not wanted holds `otherwise` in each word.
  WOOTZ_DEVICE Letter(bool wanted, const void* from, uint32_t otherwise = 0) : from_(from) {
    for (uint32_t& word : words_) word = wanted ? kEmpty : otherwise;
  }

  WOOTZ_DEVICE bool is_missing() const {
    uint32_t most = 0;
    for (uint32_t word : words_) most = max(most, word);
    return most == kEmpty;
  }

  WOOTZ_DEVICE void poll() {
    auto& w = words_;
    if constexpr (kWords == 1) {
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.relaxed.gpu.global.b32 %0, [%2]; }"
                   : "+r"(w[0])
                   : "r"(int{is_missing()}), "l"(from_)
                   : "memory");
    } else {
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; @p ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%5]; }"
                   : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
                   : "r"(int{is_missing()}), "l"(from_)
                   : "memory");
    }
  }

  template <class Value>
  WOOTZ_DEVICE Value as() const {
    return bit_cast<Value>(words_);
  }

 private:
  const void* from_;
  std::array<uint32_t, kWords> words_;
};

/// By a whole warp, for some arrays of letters. All are polled in each trip to L2.
template <class... Letters>
WOOTZ_DEVICE void receive(Letters&... arrays) {
  auto each = [&](auto visit) {
    (
        [&] {
          for (auto& letter : arrays) visit(letter);
        }(),
        ...);
  };
#pragma unroll 1
  for (int polls = 0;; ++polls) {
    each([](auto& letter) { letter.poll(); });
    bool missing = false;
    each([&](auto& letter) { missing |= letter.is_missing(); });
    if (!__any_sync(~0U, missing)) return;
    if (polls == kMostPolls) __trap();
  }
}

/// Two values of T, from their terms.
template <class T>
WOOTZ_DEVICE uint32_t add_terms(uint32_t first, uint32_t second, uint32_t last) {
  if constexpr (kIsFloat16<T>) {
    for (uint32_t term : {second, last}) asm("add.rn.f16x2 %0, %0, %1;" : "+r"(first) : "r"(term));
  } else {
    for (uint32_t term : {second, last}) asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(first) : "r"(term));
  }
  return first;
}

template <class T>
WOOTZ_DEVICE uint4 add_terms(const Letter<4>& first, const Letter<4>& second, const Letter<4>& last) {
  const auto a = first.as<uint4>(), b = second.as<uint4>(), c = last.as<uint4>();
  return {add_terms<T>(a.x, b.x, c.x), add_terms<T>(a.y, b.y, c.y), add_terms<T>(a.z, b.z, c.z),
          add_terms<T>(a.w, b.w, c.w)};
}

}  // namespace wootz::persistent
