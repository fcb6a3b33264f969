// A workaround for a bug in NVIDIA's drivers (see the notes of release 595.71.05).
#pragma once

#include <cstdint>
#include <span>

namespace wootz {

/// The driver can set bit 85 of a TMA descriptor for a padded or overlapping tensor that spans under 128 KiB, and
/// Blackwell then faults now and then. Like CUTLASS, this clears the bit on any card. It does so for any driver too.
///
/// A row has `row_bytes`. `extents` and `strides`, in bytes, are those of the other dimensions.
inline void guard_small_tensor(std::span<uint64_t, 16> descriptor, uint64_t row_bytes,
                               std::span<const uint64_t> extents, std::span<const uint64_t> strides) {
  uint64_t span = row_bytes;
  for (size_t d = 0; d < extents.size(); ++d) span += (extents[d] - 1) * strides[d];
  if (span < uint64_t{128} * 1024) descriptor[1] &= ~(uint64_t{1} << (85 - 64));
}

}  // namespace wootz
