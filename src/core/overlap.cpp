#include "core/overlap.h"

#include <algorithm>
#include <cstdlib>

namespace wootz {
namespace {

/// The bytes from a view's lowest element to its highest.
struct Extent {
  int64_t first, bytes;

  /// With a `pitch`, the dimensions that step by multiples of it are left out.
  explicit Extent(const Tensor& t, int64_t pitch = 0)
      : first(reinterpret_cast<intptr_t>(t.data)), bytes(size_of(t.dtype)) {
    const int64_t element = bytes;
    for (int d = 0; d < t.dims; ++d) {
      const int64_t step = t.strides[d] * element, reach = step * (t.shape[d] - 1);
      if (pitch && step % pitch == 0) continue;
      first += reach < 0 ? reach : 0, bytes += std::abs(reach);
    }
  }

  int64_t end() const { return first + bytes; }
};

/// Whether they keep to different columns, if memory is laid out in rows of `pitch` bytes.
bool side_by_side(const Tensor& a, const Tensor& b, int64_t pitch) {
  const Extent left(a, pitch), right(b, pitch);
  const int64_t column = ((right.first - left.first) % pitch + pitch) % pitch;
  return left.bytes <= column && column + right.bytes <= pitch;
}

bool apart(const Tensor& a, const Tensor& b) {
  const Extent left(a), right(b);
  if (left.end() <= right.first || right.end() <= left.first) return true;
  for (const Tensor* t : {&a, &b}) {
    for (int d = 0; d < t->dims; ++d) {
      if (t->strides[d] && side_by_side(a, b, std::abs(t->strides[d]) * size_of(t->dtype))) return true;
    }
  }
  return false;
}

/// Whether both step along `d` from page to page of the same size, and do not meet within one.
bool apart_in_pages(Tensor a, Tensor b, int d) {
  const int64_t page = a.strides[d] * size_of(a.dtype);
  if (a.shape[d] == 1 || b.strides[d] * size_of(b.dtype) != page) return false;
  a.shape[d] = b.shape[d] = 1;
  const Extent left(a), right(b);
  return std::max(left.end(), right.end()) - std::min(left.first, right.first) <= std::abs(page) && apart(a, b);
}

}  // namespace

bool overlaps_itself(const Tensor& t) {
  for (int d = 0; d < t.dims; ++d) {
    int64_t finer = 0;  // What the dimensions with smaller strides span.
    for (int other = 0; other < t.dims; ++other) {
      const int64_t stride = std::abs(t.strides[other]);
      if (other != d && stride <= std::abs(t.strides[d])) finer += stride * (t.shape[other] - 1);
    }
    if (t.shape[d] > 1 && std::abs(t.strides[d]) <= finer) return true;
  }
  return false;
}

bool overlap(const Tensor& a, const Tensor& b) {
  if (apart(a, b)) return false;
  for (int d = 0; d < std::min(a.dims, b.dims); ++d) {
    if (apart_in_pages(a, b, d)) return false;
  }
  return true;
}

bool same_rows(const Tensor& a, const Tensor& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.dims != b.dims) return false;
  for (int d = 0; d + 1 < a.dims; ++d) {
    if (a.shape[d] > 1 && a.strides[d] != b.strides[d]) return false;
  }
  return true;
}

}  // namespace wootz
