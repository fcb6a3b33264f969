// A tensor's rows by 32-bit index, which lanes can work out and pass on in a few instructions.
#pragma once

#include "core/view.h"

namespace wootz {

class Rows {
 public:
  static constexpr uint32_t kNone = UINT32_MAX;

  /// An index counts the largest power of two that divides all strides.
  explicit Rows(const Tensor& tensor)
      : bytes(tensor ? static_cast<int>(tensor.shape[tensor.dims - 1] * size_of(tensor.dtype)) : 0),
        halves(bytes % 16 || !rows_aligned(16, tensor)),
        data_(data_of<const char>(tensor)) {
    const Tensor t = bytes_of(tensor);
    int64_t all = int64_t{1} << 30, last = 0;
    for (int d = 0; d + 1 < t.dims; ++d) all |= t.shape[d] > 1 ? t.strides[d] : 0;
    unit_ = static_cast<uint32_t>(all & -all);
    for (int d = 0; d + 1 < t.dims; ++d) {
      if (t.shape[d] <= 1) continue;
      strides_[d] = static_cast<uint32_t>(t.strides[d] / unit_);
      last += (t.shape[d] - 1) * (t.strides[d] / unit_);
    }
    indexed = all > 0 && last < kNone;
  }

  WOOTZ_INLINE uint32_t index(int i, int j, int k = 0) const {
    return i * strides_[0] + j * strides_[1] + k * strides_[2];
  }

  WOOTZ_INLINE const char* at(uint32_t index, int byte = 0) const { return data_ + byte + uint64_t{index} * unit_; }

  int bytes;     ///< Of a row.
  bool halves;   ///< Whether rows are made of aligned eights of bytes only, as FP8 may be.
  bool indexed;  ///< Whether every row has an index.

 private:
  const char* data_;
  uint32_t unit_, strides_[3] = {};
};

}  // namespace wootz
