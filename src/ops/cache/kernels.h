#pragma once

#include "core/paging.h"
#include "wootz/cache.h"

namespace wootz {

void cuda_gather_cache(Context& context, const GatherCacheArgs& args);

template <class T, class Cached>
struct Gather {
  View<T, 3> out;
  View<const Cached, 4> cache;
  Requests requests;
  PageTable pages;
  const int32_t* offsets;
  CacheScale scale;

  explicit Gather(const GatherCacheArgs& args)
      : out(args.out),
        cache(args.cache),
        requests(args.starts, args.page_table.shape[0], args.out.shape[0]),
        pages(args.cache, args.page_table),
        offsets(data_of<const int32_t>(args.offsets)),
        scale(args.scale) {}

  /// Null if the token has no row.
  WOOTZ_INLINE const Cached* source(int token, int head) const {
    const int request = requests.owner(token);
    if (request >= requests.count()) return nullptr;
    const int64_t key = int64_t{offsets ? offsets[request] : 0} + token - requests.tokens(request).begin;
    if (key < 0 || key >= pages.capacity()) return nullptr;
    return pages.row(cache, request, static_cast<int>(key), head);
  }
};

}  // namespace wootz
