#pragma once

#include <algorithm>

#include "core/view.h"
#include "wootz/attention.h"

namespace wootz {

void cuda_attention(Context& context, const AttentionArgs& args);
void cpu_attention(Context& context, const AttentionArgs& args);

/// Positions are counted in 32 bits, with room to add two.
inline constexpr int64_t kMaxPositions = (int64_t{1} << 30) - 1;

/// The most keys that a request can have.
inline int64_t max_keys(const AttentionArgs& args) {
  return std::min(args.page_table.shape[1] * args.k_cache.shape[1], kMaxPositions);
}

struct Range {
  int begin, end;

  WOOTZ_INLINE int size() const { return end - begin; }
  WOOTZ_INLINE bool contains(int i) const { return begin <= i && i < end; }
};

/// Where a key is in the caches.
struct Slot {
  int page, offset;  ///< The page is negative if there is no such key.
};

/// Which queries see which keys. All that is read from the caller's indices is bounded here.
class PagedBatch {
 public:
  explicit PagedBatch(const AttentionArgs& args)
      : page_table_(args.page_table),
        kv_lens_(data_of<const int32_t>(args.kv_lens)),
        q_starts_(data_of<const int32_t>(args.q_starts)),
        requests_(static_cast<int>(args.kv_lens.shape[0])),
        tokens_(static_cast<int>(args.q.shape[0])),
        pages_(static_cast<int>(std::min<int64_t>(args.k_cache.shape[0], INT32_MAX))),
        page_size_(static_cast<int>(std::min(args.k_cache.shape[1], kMaxPositions))),
        max_keys_(static_cast<int>(max_keys(args))),
        window_(static_cast<int>(args.window ? std::min(args.window, kMaxPositions) : kMaxPositions)),
        causal_(args.causal != 0) {}

  /// The request with this index is made of the tokens that no other has. It has no keys.
  WOOTZ_INLINE int requests() const { return requests_; }

  WOOTZ_INLINE bool ragged() const { return q_starts_ != nullptr; }

  WOOTZ_INLINE int first_query(int request) const { return ragged() ? clamp(q_starts_[request], 0, tokens_) : request; }

  WOOTZ_INLINE Range queries(int request) const {
    return {first_query(request), request < requests_ ? first_query(request + 1) : tokens_};
  }

  WOOTZ_INLINE int keys(int request) const { return request < requests_ ? clamp(kv_lens_[request], 0, max_keys_) : 0; }

  /// The keys that the query at `position` of a request with so many `keys` sees.
  WOOTZ_INLINE Range visible(int position, int keys) const {
    return {clamp(position - window_ + 1, 0, keys), causal_ ? clamp(position + 1, 0, keys) : keys};
  }

  WOOTZ_INLINE Slot slot(int request, int key) const {
    const int page = page_table_.row(request)[key / page_size_];
    return {page < pages_ ? page : -1, key % page_size_};
  }

 private:
  View<const int32_t> page_table_;
  const int32_t *kv_lens_, *q_starts_;
  int requests_, tokens_, pages_, page_size_, max_keys_, window_;
  bool causal_;
};

}  // namespace wootz
