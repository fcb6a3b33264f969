// Thread block clusters. Needs `feature::clusters`.
#pragma once

#include "device/barrier.cuh"

namespace wootz::cluster {

/// With `wait`, a barrier among the cluster's threads that have not exited. It orders no memory but published barriers.
WOOTZ_DEVICE void arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }

WOOTZ_DEVICE void wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

/// Both, and each thread then sees what the others have written.
WOOTZ_DEVICE void sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

/// The same place in the shared memory of block `rank`.
WOOTZ_DEVICE SharedAddress remote(SharedAddress address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

template <class T>
WOOTZ_DEVICE T* remote(T* pointer, int rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(pointer) : "r"(rank));
  return pointer;
}

/// Arrives at a `remote` barrier.
WOOTZ_DEVICE void signal(SharedAddress barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/// Stores to a `remote` address, and counts the bytes on a `remote` barrier of the same block. Unlike a cluster
/// barrier, this costs no memory fence.
WOOTZ_DEVICE void send(SharedAddress address, float value, SharedAddress barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
               :
               : "r"(address), "f"(value), "r"(barrier)
               : "memory");
}

WOOTZ_DEVICE void send(SharedAddress address, float2 value, SharedAddress barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
               :
               : "r"(address), "f"(value.x), "f"(value.y), "r"(barrier)
               : "memory");
}

WOOTZ_DEVICE void send(SharedAddress address, float4 value, SharedAddress barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               :
               : "r"(address), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(barrier)
               : "memory");
}

}  // namespace wootz::cluster
