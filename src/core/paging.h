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

WOOTZ_INLINE int bounded(int value, int most) { return std::min(std::max(value, 0), most); }

/// A select would make a GPU wait for the load here, and a branch is slow.
WOOTZ_INLINE int load_if(bool wanted, const int32_t* from, int otherwise) {
#ifdef __CUDA_ARCH__
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.s32 %0, [%2]; }"
               : "+r"(otherwise)
               : "r"(int{wanted}), "l"(from));
  return otherwise;
#else
  return wanted ? *from : otherwise;
#endif
}

struct Range {
  int begin, end;

  WOOTZ_INLINE int size() const { return end - begin; }
  WOOTZ_INLINE bool contains(int i) const { return begin <= i && i < end; }
};

/// Each request's tokens. Two spare requests follow the last: the tokens after all others', and those before.
class Requests {
 public:
  static constexpr int kSpare = 2;

  /// Without `starts`, each has one token.
  Requests(const Tensor& starts, int64_t count, int64_t tokens)
      : starts_(data_of<const int32_t>(starts)), count_(position_count(count)), tokens_(position_count(tokens)) {}

  WOOTZ_INLINE int count() const { return count_; }

  WOOTZ_INLINE Range tokens(int request) const {
    const int next = request < count_ ? request + 1 : 0;
    const int begin = load_if(starts_ && request <= count_, starts_ + request, starts_ ? 0 : request);
    const int end = load_if(starts_ && request != count_, starts_ + next, starts_ ? tokens_ : request + 1);
    return {bounded(begin, tokens_), bounded(end, tokens_)};
  }

  WOOTZ_INLINE int owner(int token) const {
    if (token < tokens(0).begin) return count_ + 1;
    int request = 0;
    for (int last = count_; request < last;) {
      const int middle = (request + last + 1) / 2;
      tokens(middle).begin <= token ? request = middle : last = middle - 1;
    }
    return request;
  }

 private:
  const int32_t* starts_;
  int count_, tokens_;
};

struct Slot {
  int page, offset;  ///< The page is negative if there is no such key.
};

class PageTable {
 public:
  /// What was read from the table, which a kernel need not wait for until it asks for the `slot`.
  struct Entry {
    int value = -1, offset = 0;
  };

  /// Without a `table`, request i has page i, or the first page from `starts[i]` on.
  PageTable(const Tensor& cache, const Tensor& table, const Tensor& starts = {})
      : entries_(data_of<const int32_t>(table ? table : starts)),
        stride_(table ? table.strides[0] : 1),
        of_starts_(starts),
        pages_(static_cast<uint32_t>(std::min<int64_t>(cache.shape[0], INT32_MAX))),
        page_size_(std::max(position_count(cache.shape[1]), 1)),
        capacity_(position_count((table ? table.shape[1] : 1) * cache.shape[1])) {}

  /// The most keys that a request can have.
  WOOTZ_INLINE int capacity() const { return capacity_; }

  /// A key that is `wanted` must be under the capacity.
  WOOTZ_INLINE Entry look_up(int request, int key, bool wanted = true) const {
    const int32_t* entry = entries_ + request * stride_ + static_cast<uint32_t>(key / page_size_);
    return {load_if(wanted && entries_, entry, wanted ? request : -1), key % page_size_};
  }

  WOOTZ_INLINE Slot slot(Entry entry) const {
    const auto value = static_cast<uint32_t>(entry.value);
    const bool exists = value < (of_starts_ ? capacity_ - entry.offset : pages_);
    return {!exists ? -1 : of_starts_ ? 0 : entry.value, entry.offset + (of_starts_ && exists ? entry.value : 0)};
  }

  /// Null if there is none.
  template <class T>
  WOOTZ_INLINE T* row(const View<T, 4>& cache, int request, int key, int head) const {
    const Slot at = slot(look_up(request, key));
    return at.page < 0 ? nullptr : cache.row(at.page, at.offset, head);
  }

 private:
  const int32_t* entries_;
  int64_t stride_;
  bool of_starts_;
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
