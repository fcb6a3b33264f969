// Thread block clusters. Needs `feature::clusters`.
#pragma once

#include "device/barrier.cuh"

namespace wootz::cluster {

/// With `await_start`, makes sure that all blocks of the cluster have started and published their barriers.
WOOTZ_DEVICE void announce_start() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }

WOOTZ_DEVICE void await_start() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

/// The same place in the shared memory of block `rank`.
WOOTZ_DEVICE SharedAddress remote(SharedAddress address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

/// Stores to a `remote` address, and counts the bytes on a `remote` barrier of the same block. Unlike a cluster
/// barrier, this costs no memory fence.
WOOTZ_DEVICE void send(SharedAddress address, float2 value, SharedAddress barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
               :
               : "r"(address), "f"(value.x), "f"(value.y), "r"(barrier)
               : "memory");
}

}  // namespace wootz::cluster
