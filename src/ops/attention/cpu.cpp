#include <vector>

#include "core/parallel.h"
#include "ops/attention/kernels.h"

namespace wootz {
namespace {

template <class T>
float dot(const float* a, const T* b, int64_t count) {
  constexpr int kLanes = 8;
  float sums[kLanes] = {}, total = 0;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += a[i + lane] * float(b[i + lane]);
  }
  for (; i < count; ++i) total += a[i] * float(b[i]);
  for (const float sum : sums) total += sum;
  return total;
}

template <class T>
void attend(const AttentionArgs& args, const PagedBatch& batch, int request, int token, int64_t head) {
  const int64_t dim = args.q.shape[2], kv_head = head / (args.q.shape[1] / args.k_cache.shape[2]);
  const int keys = batch.keys(request);
  const Range visible = batch.visible(keys - (batch.queries(request).end - token), keys);
  auto cached = [&](const Tensor& cache, int key) -> const T* {
    const Slot slot = batch.slot(request, key);
    return slot.page < 0 ? nullptr : View<const T, 4>(cache).row(slot.page, slot.offset, kv_head);
  };

  std::vector<float> q(dim), sums(dim), scores;
  for (int64_t i = 0; i < dim; ++i) q[i] = float(View<const T, 3>(args.q).row(token, head)[i]);
  float largest = -INFINITY;
  for (int key = visible.begin; key < visible.end; ++key) {
    const T* k = cached(args.k_cache, key);
    const double score = k ? dot(q.data(), k, dim) * args.scale : 0;
    scores.push_back(static_cast<float>(args.softcap > 0 ? args.softcap * std::tanh(score / args.softcap) : score));
    largest = std::max(largest, scores.back());
  }

  double total = 0;
  for (int key = visible.begin; key < visible.end; ++key) {
    const float weight = std::exp(scores[key - visible.begin] - largest);
    total += weight;
    const T* v = cached(args.v_cache, key);
    for (int64_t i = 0; v && i < dim; ++i) sums[i] += weight * float(v[i]);
  }
  T* out = View<T, 3>(args.out).row(token, head);
  for (int64_t i = 0; i < dim; ++i) out[i] = T(total == 0 ? 0 : static_cast<float>(sums[i] / total));
  if (args.lse) View<float>(args.lse).row(head)[token] = static_cast<float>(largest + std::log(total));
}

}  // namespace

void cpu_attention(Context& context, const AttentionArgs& args) {
  const PagedBatch batch(args);
  const int64_t heads = args.q.shape[1];
  with_float_type(args.q.dtype, [&]<class T>() {
    for (int request = 0; request <= batch.requests(); ++request) {
      const Range queries = batch.queries(request);
      const int64_t count = std::max(queries.size(), 0), work = count * heads * batch.keys(request) * args.q.shape[2];
      // By head first, because later queries have more keys.
      parallel_for(context, heads * count, work, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          attend<T>(args, batch, request, queries.begin + static_cast<int>(i % count), i / count);
        }
      });
    }
  });
}

}  // namespace wootz
