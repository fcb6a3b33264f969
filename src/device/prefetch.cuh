// Fills L2 while memory would idle. It needs `feature::bulk_copy`.
#pragma once

#include "device/tma.cuh"

namespace wootz {

/// By a warp in each of so many `blocks`, until it is told to `stop()`. Each asks for a chunk at a time, so that other
/// loads do not queue behind a burst. With a block on each SM, 8 KiB make about memory's rate.
template <class Stop>
WOOTZ_DEVICE void prefetch_paced(const char* data, int bytes, int chunk_bytes, int block, int blocks, Stop stop) {
  constexpr uint32_t kPaceCycles = 600;
#pragma unroll 1
  for (int at = block * chunk_bytes; at < bytes && !stop(); at += blocks * chunk_bytes) {
    const uint32_t start = clock();
    if (elect()) prefetch_to_l2(data + at, min(chunk_bytes, bytes - at), Eviction::normal);
    while (uint32_t(clock()) - start < kPaceCycles) __nanosleep(64);
    __syncwarp();
  }
}

}  // namespace wootz
