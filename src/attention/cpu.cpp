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

template <class T, class Cached>
void attend(const Attention& a, const Batch& batch, int request, int token, int head) {
  const int kv_head = static_cast<int>(head / a.group()), keys = batch.keys(request);
  const Range visible = batch.visible(keys - (batch.tokens(request).end - token), keys);
  const PageTable pages = a.pages();
  auto cached = [&](const View<const Cached, 4>& cache, int key) { return pages.row(cache, request, key, kv_head); };

  const Queries<T> queries(a);
  std::vector<float> q(a.dim()), acc(a.value_dim()), scores;
  for (int i = 0; i < queries.dim; ++i) q[i] = float(*queries.at(token, head, i));
  const float sink = Sinks<T>(a)[head];
  const double scale = a.scale * CacheScale(a.k_scale)[kv_head];
  float largest = sink;
  for (int key = visible.begin; key < visible.end; ++key) {
    const double score = dot<8>(q.data(), cached(a.k_cache, key), a.dim()) * scale;
    scores.push_back(static_cast<float>(ScoreTransform<double>(a)(score)));
    largest = std::max(largest, scores.back());
  }

  const float shift = largest == -INFINITY ? 0 : largest;
  double total = std::exp(sink - shift);
  for (int key = visible.begin; key < visible.end; ++key) {
    const float weight = std::exp(scores[key - visible.begin] - shift);
    total += weight;
    const Cached* v = cached(a.v_cache, key);
    for (size_t i = 0; i < acc.size(); ++i) acc[i] += weight * float(v[i]);
  }
  T* out = View<T, 3>(a.out).row(token, head);
  const double factor = total == 0 ? 0 : CacheScale(a.v_scale)[kv_head] / total;
  for (size_t i = 0; i < acc.size(); ++i) out[i] = T(static_cast<float>(acc[i] * factor));
  if (a.lse) View<float>(a.lse).row(head)[token] = static_cast<float>(shift + std::log(total));
}

template <class T, class Cached>
void attend_all(Context& context, const Attention& a) {
  const Batch batch(a);
  for (int request = 0; request < batch.count() + Requests::kSpare; ++request) {
    const Range queries = batch.tokens(request);
    const int64_t count = std::max(queries.size(), 0), work = count * a.heads() * batch.keys(request) * a.dim();
    // By head first, because later queries have more keys.
    parallel_for(context, a.heads() * count, work, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        attend<T, Cached>(a, batch, request, queries.begin + static_cast<int>(i % count), static_cast<int>(i / count));
      }
    });
  }
}

}  // namespace

void cpu_attention(Context& context, const Attention& a) {
  check_indices(a);
  with_float_type(a.q.dtype, [&]<class T>() {
    with_cached_type<T>(a.k_cache, [&]<class Cached>() { attend_all<T, Cached>(context, a); });
  });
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
