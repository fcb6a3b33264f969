// Where a batch's tokens are: among its requests, and in a paged cache. All that is read from the caller's indices is
// bounded here.
#pragma once

#include <algorithm>

#include "core/divisor.h"
#include "core/view.h"

namespace wootz {

/// Positions are counted in 32 bits, with room to add two.
inline constexpr int64_t kMaxPositions = (int64_t{1} << 30) - 1;

inline int position_count(int64_t count) { return static_cast<int>(std::min(count, kMaxPositions)); }

struct Range {
  int begin, end;

  WOOTZ_INLINE int size() const { return end - begin; }
  WOOTZ_INLINE bool contains(int i) const { return begin <= i && i < end; }
};

/// Each request's tokens. One more request, after the last, is made of the tokens that no other has.
class Requests {
 public:
  /// Without `starts`, each has one token.
  Requests(const Tensor& starts, int64_t count, int64_t tokens)
      : starts_(data_of<const int32_t>(starts)), count_(position_count(count)), tokens_(position_count(tokens)) {}

  WOOTZ_INLINE int count() const { return count_; }

  WOOTZ_INLINE Range tokens(int request) const {
    return {start(request), request < count_ ? start(request + 1) : tokens_};
  }

  WOOTZ_INLINE int owner(int token) const {
    int request = 0;
    for (int last = count_; request < last;) {
      const int middle = (request + last + 1) / 2;
      start(middle) <= token ? request = middle : last = middle - 1;
    }
    return request;
  }

 private:
  WOOTZ_INLINE int start(int request) const { return starts_ ? clamp(starts_[request], 0, tokens_) : request; }

  const int32_t* starts_;
  int count_, tokens_;
};

struct Slot {
  int page = -1, offset = 0;
};

class PageTable {
 public:
  /// Without a `table`, request i has page i, or the first page from `starts[i]` on.
  PageTable(const Tensor& cache, const Tensor& table, const Tensor& starts = {})
      : table_(table),
        starts_(data_of<const int32_t>(starts)),
        pages_(static_cast<uint32_t>(std::min<int64_t>(cache.shape[0], INT32_MAX))),
        page_size_(std::max(position_count(cache.shape[1]), 1)),
        capacity_(position_count((table ? table.shape[1] : 1) * cache.shape[1])) {}

  /// The most keys that a request can have.
  WOOTZ_INLINE int capacity() const { return capacity_; }

  /// For a key under the capacity. The page is not yet checked, so that a kernel need not wait for it here.
  WOOTZ_INLINE Slot slot(int request, int key) const {
    if (table_) return {table_.row(request)[key / page_size_], key % page_size_};
    if (!starts_) return {request, key};
    const int offset = clamp(starts_[request], 0, capacity_) + key;
    return {offset < capacity_ ? 0 : -1, offset};
  }

  WOOTZ_INLINE bool exists(Slot slot) const { return static_cast<uint32_t>(slot.page) < pages_; }

  /// Null if there is none.
  template <class T>
  WOOTZ_INLINE T* row(const View<T, 4>& cache, Slot slot, int head) const {
    return exists(slot) ? cache.row(slot.page, slot.offset, head) : nullptr;
  }

 private:
  View<const int32_t> table_;
  const int32_t* starts_;
  uint32_t pages_;
  Divisor page_size_;
  int capacity_;
};

/// What a cache's stored values are multiplied by: nothing, one number, or one for each head.
class CacheScale {
 public:
  CacheScale(const Tensor& scale) : data_(data_of<const float>(scale)), stride_(scale.shape[0] > 1) {}

  WOOTZ_INLINE float operator[](int head) const { return data_ ? data_[head * stride_] : 1; }

 private:
  const float* data_;
  int stride_;
};

/// Calls `body.operator()<Cached>()`, for a cache that holds T or FP8.
template <class T, class Body>
void with_cached_type(const Tensor& cache, Body&& body) {
  cache.dtype == DType::float8_e4m3 ? body.template operator()<E4M3>() : body.template operator()<T>();
}

}  // namespace wootz
