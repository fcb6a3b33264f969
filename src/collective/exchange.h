// One thread's steps in a round of epilogue/lamport.h, a packet at a time. The CPU and the GPU share them.
#pragma once

#include <chrono>
#include <thread>

#include "epilogue/lamport.h"

namespace wootz {

struct ExchangeParams {
  LamportBuffer peers;
  int64_t timeout_ns;
  int32_t* failed;
  char* multicast = nullptr;

  explicit ExchangeParams(const AllReduceArgs& args)
      : peers(&args), timeout_ns(args.peers.timeout_ms * 1'000'000), failed(args.peers.failed) {}
};

/// Every packet is sent, with two shots relayed by its owner, and received. Packets past a row's end are skipped, and
/// the last is padded.
template <class T>
class Exchange {
 public:
  using Packet = remote::Packet;
  static constexpr int kCount = sizeof(Packet) / sizeof(T);

  WOOTZ_INLINE explicit Exchange(const ExchangeParams& params) : p(params), peers(params.peers), round(peers.round()) {}

  WOOTZ_INLINE void send(int token, int byte, const Packet& part) const {
    if (peers.two_shot) return peers.send(round, token, byte, part);
    broadcast(place(peers.rank, token, byte), part);
  }

  /// Only with two shots.
  WOOTZ_INLINE void reduce_share(int token, int byte) {
    if (byte / LamportBuffer::kLineBytes % peers.owners != peers.rank) return;
    broadcast(reduced_place(token, byte), add_parts(token, byte));
  }

  /// NaN after a failure.
  WOOTZ_INLINE Packet receive(int token, int byte) {
    return peers.two_shot ? take<1>(reduced_place(token, byte), 1)[0] : add_parts(token, byte);
  }

  WOOTZ_INLINE bool failed() const { return round.failed(); }

  /// Once a thread has received all, it tells the host of any failure that it knows of.
  WOOTZ_INLINE void report() const {
    if (failed() && p.failed) remote::store(p.failed, 1U);
  }

 private:
  WOOTZ_INLINE int place(int sender, int token, int byte) const {
    return peers.slot(round, sender, byte / LamportBuffer::kLineBytes) + LamportBuffer::within_panel(token, byte);
  }

  WOOTZ_INLINE int reduced_place(int token, int byte) const {
    return peers.slot(round, peers.ranks, 0) + byte / LamportBuffer::kLineBytes * peers.panel_bytes +
           LamportBuffer::within_panel(token, byte);
  }

  WOOTZ_INLINE void broadcast(int offset, Packet packet) const {
    if (failed()) return;
    packet = never_empty(packet);
#if __CUDA_ARCH__ >= 900
    if (p.multicast) {
      asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};"
                   :
                   : "l"(p.multicast + offset), "r"(packet[0]), "r"(packet[1]), "r"(packet[2]), "r"(packet[3])
                   : "memory");
      return;
    }
#endif
    peers.for_each_buffer([&](char* buffer) { remote::store(buffer + offset, packet); });
  }

  /// Waits for a packet in so many slots, and empties them. All the loads of a try are in flight at once.
  template <int kMost>
  WOOTZ_INLINE std::array<Packet, kMost> take(int offset, int slots) {
    constexpr Packet kNone = {kEmpty, kEmpty, kEmpty, kEmpty};
    char* const first = peers.buffers[peers.rank] + offset;
    std::array<Packet, kMost> parts = {};
    int64_t deadline = 0;
    for (uint32_t tries = 1;; ++tries) {
      if (failed()) return {kNone};
#pragma unroll
      for (int i = 0; i < kMost; ++i) {
        if (i < slots) parts[i] = remote::load<4>(first + i * peers.slot_bytes);
      }
      uint32_t most = 0;
      for (const Packet& part : parts) {
        for (const uint32_t word : part) most = word > most ? word : most;
      }
      if (most != kEmpty) break;
      if (!kOnDevice || tries % kTriesPerCheck == 0) check_health(deadline);
    }
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      if (i < slots) remote::store(first + i * peers.slot_bytes, kNone);
    }
    return parts;
  }

  WOOTZ_INLINE Packet add_parts(int token, int byte) {
    const auto parts = take<kMaxRanks>(place(0, token, byte), peers.ranks);
    std::array<float, kCount> sums;
    for (float& sum : sums) sum = -0.0f;
#pragma unroll
    for (int i = 0; i < kMaxRanks; ++i) {
      if (i >= peers.ranks) break;
      const auto values = bit_cast<std::array<T, kCount>>(parts[i]);
      for (int j = 0; j < kCount; ++j) sums[j] += float(values[j]);
    }
    std::array<T, kCount> total;
    for (int j = 0; j < kCount; ++j) total[j] = T(sums[j]);
    return bit_cast<Packet>(total);
  }

  /// A rank that gives up tells all, because its later rounds would no longer match theirs.
  WOOTZ_INLINE void check_health(int64_t& deadline) {
    int64_t now = 0;
#ifdef __CUDA_ARCH__
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
#else
    std::this_thread::yield();
    now = std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
#endif
    if (deadline == 0) deadline = now + p.timeout_ns;
    if (now > deadline)
      peers.for_each_buffer([](char* buffer) { remote::store(buffer + offsetof(Round, health), 0U); });
    round.health = peers.round().health;
  }

  static constexpr uint32_t kTriesPerCheck = 64;

  const ExchangeParams& p;
  const LamportBuffer& peers;
  Round round;
};

}  // namespace wootz
