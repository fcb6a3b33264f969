// Barriers among some of a block's threads, and between threads and asynchronous copies.
#pragma once

#include "device/shared.cuh"

namespace wootz {

/// `__syncthreads` for `threads` of the block's threads, in whole warps. Each kind of meeting has its own kName.
template <int kName = 1>
WOOTZ_DEVICE void sync_named(int threads) {
  asm volatile("bar.sync %0, %1;" ::"n"(kName), "r"(threads) : "memory");
}

/// The same for a name that varies, and its half that does not wait.
WOOTZ_DEVICE void sync_named(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

WOOTZ_DEVICE void arrive_named(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

/// An mbarrier. A phase ends when the set number of arrivals and all expected bytes have come; the first has parity 0.
struct Barrier {
  static constexpr int kBytes = 8;
  SharedAddress address;

  WOOTZ_DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  WOOTZ_DEVICE void arrive() const {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address) : "memory");
  }

  /// Arrives once all of this thread's earlier `copy_async` calls have landed.
  WOOTZ_DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }

  /// Arrives, and holds the phase open for `bytes` of bulk copies or remote stores. Needs `feature::bulk_copy`.
  WOOTZ_DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  /// The same without arriving.
  WOOTZ_DEVICE void expect(int bytes) const {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  /// Whether `wait` would return at once.
  WOOTZ_DEVICE bool has_ended(uint32_t parity) const {
    uint32_t ended;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(address), "r"(parity)
                 : "memory");
    return ended;
  }

  WOOTZ_DEVICE void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred done; again:\n"
#if __CUDA_ARCH__ >= 900
        "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
#else
        "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
#endif
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

}  // namespace wootz
