// The CPU's attention: an online softmax over blocks of keys, which are gathered from their pages for many rows at
// once.
//
// Blocks begin at multiples of their size, and no row's sums depend on its neighbours. So a query has the same bits in
// any batch.

#include <numbers>

#include "attention/cpu.h"
#include "core/simd_dots.h"

namespace wootz {
namespace {

using namespace simd;

constexpr int kBlockKeys = 64, kKeyVectors = kBlockKeys / kLanes;
/// The vectors of each row that the product with the values sums at a time.
constexpr int kValueVectors = 4;

template <class T, class Cached>
class FlashAttention {
  using Operand = OperandFor<T>;

 public:
  FlashAttention(const Attention& a, int64_t most_rows)
      : a_(a),
        batch_(a),
        dim_(round_up(a.dim(), kColumns<Operand>)),
        value_dim_(round_up(a.value_dim(), kValueVectors * kLanes)),
        rows_(most_rows),
        q_(most_rows * dim_),
        k_(kBlockKeys * dim_),
        v_(kBlockKeys * value_dim_),
        acc_(most_rows * value_dim_) {}

  [[gnu::flatten]] void operator()(const QueryRows& item) const {
    start(item);
    const auto scale = static_cast<float>(a_.scale * CacheScale(a_.k_scale)[item.kv_head] * std::numbers::log2e);
    const Range all = visible_to(0, item.count);
    for (int block = all.begin / kBlockKeys * kBlockKeys; block < all.end; block += kBlockKeys) {
      gather(item, block, within(all, block));
      for_tiles(0, item.count, [&]<int kRows>(int64_t first) { attend<kRows>(first, block, scale); });
    }
    finish(item);
  }

 private:
  /// Scores are in units of log2.
  struct Row {
    Vector total;  ///< Of the weights, by lane.
    float largest;
    Range visible;
    int token, head;
  };

  /// Later rows see later keys.
  Range visible_to(int64_t first, int64_t count) const {
    return {rows_[first].visible.begin, rows_[first + count - 1].visible.end};
  }

  static Range within(Range keys, int block) {
    return {bounded(keys.begin - block, kBlockKeys), bounded(keys.end - block, kBlockKeys)};
  }

  void start(const QueryRows& item) const {
    const auto [tokens, keys] = batch_.request(item.request);
    const Queries<T> queries(a_);
    for (int64_t i = 0; i < item.count; ++i) {
      const auto token = static_cast<int>(tokens.begin + (item.first + i) / a_.group());
      const auto head = static_cast<int>(item.kv_head * a_.group() + (item.first + i) % a_.group());
      const float sink = Sinks<T>(a_)[head] * std::numbers::log2e_v<float>;
      rows_[i] = {Vector{sink == -INFINITY ? 0.f : 1.f}, sink, batch_.visible(keys - (tokens.end - token), keys), token,
                  head};
      pack_row(q_ + i * dim_, queries.at(token, head, 0), queries.first_dim, dim_);
      for (int column = queries.first_dim; column < queries.dim; ++column) {
        q_[i * dim_ + column] = Operand(float(*queries.at(token, head, column)));
      }
    }
    std::fill_n(acc_ + 0, item.count * value_dim_, 0.f);
  }

  /// Scores are taken by fours, so there are zeros for the keys that complete those.
  void gather(const QueryRows& item, int block, Range keys) const {
    const PageTable pages = a_.pages();
    const View<const Cached, 4> k_cache(a_.k_cache), v_cache(a_.v_cache);
    for (int key = keys.begin / 4 * 4; key < round_up(keys.end, 4); ++key) {
      if (!keys.contains(key)) {
        std::fill_n(k_ + key * dim_, dim_, Operand{});
        continue;
      }
      const auto [page, offset] = pages.slot(pages.look_up(item.request, block + key));
      pack_row(k_ + key * dim_, k_cache.row(page, offset, item.kv_head), a_.dim(), dim_);
      pack_row(v_ + key * value_dim_, v_cache.row(page, offset, item.kv_head), a_.value_dim(), value_dim_);
    }
  }

  template <int kRows>
  void attend(int64_t first, int block, float scale) const {
    const Range keys = within(visible_to(first, kRows), block);
    if (keys.size() <= 0) return;
    alignas(Vector) float weights[kRows][kBlockKeys];
    if (keys.size() < kBlockKeys) std::memset(weights, 0, sizeof(weights));
    for (int key = keys.begin / 4 * 4; key < keys.end; key += 4) {
      dots<kRows>(weights[0] + key, kBlockKeys, q_ + first * dim_, k_ + key * dim_, dim_, dim_);
    }

    float rescales[kRows];
    bool alike = true;
    for (int i = 0; i < kRows; ++i) {
      const Range own = within(rows_[first + i].visible, block);
      rescales[i] = softmax(rows_[first + i], weights[i], own, scale);
      alike = alike && own.size() == keys.size();
    }
    // A value that a row cannot see may be NaN.
    if (alike) return add_values<kRows>(first, weights, rescales, keys);
    for (int i = 0; i < kRows; ++i)
      add_values<1>(first + i, weights + i, rescales + i, within(rows_[first + i].visible, block));
  }

  /// Turns a row's products into weights. Gives the factor for its earlier sums.
  float softmax(Row& row, float* weights, Range keys, float scale) const {
    const ScoreTransform<float> transform(a_, std::numbers::log2e);
    if (!transform.is_identity()) {
      for (int key = keys.begin; key < keys.end; ++key) weights[key] = transform(weights[key] * scale);
      scale = 1;
    }
    Vector scores[kKeyVectors], largest = splat(row.largest);
    unrolled<kKeyVectors>([&](auto i) {
      scores[i] = upcast(weights + i * kLanes) * scale;
      const Words place = iota() + static_cast<uint32_t>(i * kLanes - keys.begin);
      if (keys.size() < kBlockKeys)
        scores[i] = place < static_cast<uint32_t>(keys.size()) ? scores[i] : splat(-INFINITY);
      largest = max(largest, scores[i]);
    });
    largest = reduce(largest, [](Vector a, Vector b) { return max(a, b); });
    const Vector shift = largest == -INFINITY ? Vector{} : largest, rescale = exp2(row.largest - shift);
    row.largest = largest[0], row.total *= rescale;
    unrolled<kKeyVectors>([&](auto i) {
      const Vector weight = exp2(scores[i] - shift);
      store(weights + i * kLanes, weight), row.total += weight;
    });
    return rescale[0];
  }

  template <int kRows>
  void add_values(int64_t first, const float (*weights)[kBlockKeys], const float* rescales, Range keys) const {
    for (int64_t column = 0; column < value_dim_; column += kValueVectors * kLanes) {
      auto place = [&](int i) {
        return acc_ + ((first + i / kValueVectors) * value_dim_ + column + i % kValueVectors * kLanes);
      };
      Vector acc[kRows * kValueVectors];
      unrolled<kRows * kValueVectors>([&](auto i) { acc[i] = upcast(place(i)) * rescales[i / kValueVectors]; });
      for (int key = keys.begin; key < keys.end; ++key) {
        const float* values = v_ + (key * value_dim_ + column);
        unrolled<kRows * kValueVectors>([&](auto i) {
          acc[i] = fma(splat(weights[i / kValueVectors][key]), upcast(values + i % kValueVectors * kLanes), acc[i]);
        });
      }
      unrolled<kRows * kValueVectors>([&](auto i) { store(place(i), acc[i]); });
    }
  }

  void finish(const QueryRows& item) const {
    for (int64_t i = 0; i < item.count; ++i) {
      const Row& row = rows_[i];
      const float total = reduce(row.total, std::plus{})[0];
      const float factor = total == 0 ? 0 : CacheScale(a_.v_scale)[item.kv_head] / total;
      T* out = View<T, 3>(a_.out).row(row.token, row.head);
      for (int64_t column = 0; column < a_.value_dim(); column += kLanes) {
        downcast(out + column, upcast(acc_ + (i * value_dim_ + column)) * factor, a_.value_dim() - column);
      }
      if (a_.lse)
        View<float>(a_.lse).row(row.head)[row.token] = float(row.largest * std::numbers::ln2 + std::log(total));
    }
  }

  const Attention& a_;
  Batch batch_;
  int64_t dim_, value_dim_;  ///< With padding.
  Buffer<Row> rows_;
  Buffer<Operand> q_, k_;
  Buffer<float> v_, acc_;
};

}  // namespace

template <>
void simd_attention<kIsa>(const Attention& a, std::span<const QueryRows> items) {
  int64_t most_rows = 0;
  for (const QueryRows& item : items) most_rows = std::max(most_rows, item.count);
  with_float_type(a.q.dtype, [&]<class T>() {
    with_cached_type<T>(a.k_cache, [&]<class Cached>() {
      const FlashAttention<T, Cached> attend(a, most_rows);
      for (const QueryRows& item : items) attend(item);
    });
  });
}

}  // namespace wootz
