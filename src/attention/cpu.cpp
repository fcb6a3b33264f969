#include "attention/cpu.h"

#include <vector>

#include "attention/kernels.h"
#include "core/parallel.h"

namespace wootz {
namespace {

/// What a GPU can only bound, the CPU refuses.
void check_indices(const Attention& a) {
  const Check check(a.q_rope ? "mla_attention" : "attention", Device::cpu());
  check.rising("q_starts", a.q_starts, a.tokens());
  const Batch batch(a);
  const PageTable pages = a.pages();
  for (int request = 0; request < batch.count(); ++request) {
    const int queries = batch.tokens(request).size(), keys = data_of<const int32_t>(a.kv_lens)[request];
    if (queries == 0) continue;
    check.that(keys == batch.keys(request), "kv_lens has ", keys, " for request ", request, ", expected 0 to ",
               pages.capacity());
    auto check_key = [&](int key) {
      const PageTable::Entry entry = pages.look_up(request, key);
      check.that(pages.slot(entry).page >= 0, a.kv_starts ? "kv_starts" : "page_table", " has ", entry.value,
                 " for key ", key, " of request ", request, ", expected a place in the cache");
    };
    // Pages that a window has passed may be gone.
    const int64_t first = batch.visible(keys - queries, keys).begin;
    for (int64_t key = first; key < keys; key += a.k_cache.shape[1]) check_key(static_cast<int>(key));
    if (first < keys) check_key(keys - 1);
  }
}

/// Enough for many threads, where the rows allow. Fewer rows in an item would gather their keys more often.
std::vector<QueryRows> divide(const Attention& a, int request, int64_t queries) {
  constexpr int64_t kItems = 16, kLeastRows = 12;
  const int64_t rows = queries * a.group();
  const int64_t size = clamp(round_up(rows * a.kv_heads() / kItems, kLeastRows), kLeastRows, kMostQueryRows);
  const int64_t tiles = ceil_div(rows, size);
  std::vector<QueryRows> items;
  for (int kv_head = 0; kv_head < a.kv_heads(); ++kv_head) {
    for (int64_t i = 0; i < tiles; ++i) {
      // From both ends in turn, because later queries have more keys.
      const int64_t first = (i % 2 ? tiles - 1 - i / 2 : i / 2) * size;
      items.push_back({request, kv_head, first, std::min(size, rows - first)});
    }
  }
  return items;
}

}  // namespace

void cpu_attention(Context& context, const Attention& a) {
  check_indices(a);
  const Batch batch(a);
  for (int request = 0; request < batch.count() + Requests::kSpare; ++request) {
    const int64_t queries = std::max(batch.tokens(request).size(), 0);
    if (queries == 0) continue;
    const std::vector<QueryRows> items = divide(a, request, queries);
    const int64_t work = queries * a.heads() * batch.keys(request) * a.dim();
    with_isa(context.info(), [&]<Isa kIsa>() {
      parallel_for(context, std::ssize(items), work, [&](int64_t begin, int64_t end) {
        simd_attention<kIsa>(a, std::span(items).subspan(begin, end - begin));
      });
    });
  }
}

void cpu_attention_plan(Context&, const AttentionPlanArgs& args) {
  const Batch batch(args);
  auto* plan = data_of<int64_t>(args.plan);
  int64_t sum = 0, most = 0;
  for (int i = 0; i < batch.count(); ++i) {
    plan[i] = sum += batch.decoded_keys(i);
    most = std::max<int64_t>(most, batch.decoded_keys(i));
  }
  plan[batch.count()] = most;
}

}  // namespace wootz
