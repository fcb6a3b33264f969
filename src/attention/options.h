// The options that GQA and MLA share: how each is checked, what it means, and which ability a kernel needs for it.
#pragma once

#include "core/check.h"
#include "core/paging.h"
#include "core/table.h"

namespace wootz {

/// What a fixed split's length is a multiple of.
inline constexpr int kSplitKeys = 64;

/// As in `AttentionArgs`.
struct AttentionOptions {
  double scale, softcap;
  int64_t causal, window, max_q_len, split_len;
  Tensor sinks;

  template <class Args>
  explicit AttentionOptions(const Args& args)
      : scale(args.scale),
        softcap(args.softcap),
        causal(args.causal),
        window(args.window),
        max_q_len(args.max_q_len),
        split_len(args.split_len),
        sinks(args.sinks) {}

  void check(const Check& check, const Tensor& q) const {
    check.optional("sinks", sinks, DTypes(q.dtype) | DType::float32, {q.shape[1]});
    check.that(std::isfinite(scale), "scale is ", scale, ", expected a finite number");
    check.that(softcap >= 0 && std::isfinite(softcap), "softcap is ", softcap, ", expected 0 or more");
    check.that(max_q_len >= 0, "max_q_len is ", max_q_len, ", expected 0 or more");
    check.that(split_len >= 0 && split_len <= kMaxPositions && split_len % kSplitKeys == 0, "split_len is ", split_len,
               ", expected a multiple of ", kSplitKeys, " under 2^30");
  }

  /// Whether a score is anything but a multiple of q . k.
  bool transforms_scores() const { return softcap > 0; }
};

/// A kernel's `can`.
enum AttentionAbility : Abilities { kTransformsScores = 1, kFixesSplits = 2, kTakesAllOptions = ~0U };

template <class Problem>
inline constexpr Option<Problem> kAttentionOptions[] = {
    {kTransformsScores, "softcap", [](const Problem& a) { return a.transforms_scores(); }},
    {kFixesSplits, "split_len", [](const Problem& a) { return a.split_len > 0; }}};

/// Which keys a query sees.
struct Mask {
  int window;
  bool causal;

  Mask(int64_t window, int64_t causal) : window(position_count(window ? window : kMaxPositions)), causal(causal != 0) {}

  /// For the query at `position` of a request with so many `keys`.
  WOOTZ_INLINE Range visible(int position, int keys) const {
    return {bounded(position - window + 1, keys), causal ? bounded(position + 1, keys) : keys};
  }
};

/// What happens to a scaled score.
template <class Real>
struct ScoreTransform {
  Real cap;

  /// For scores that are so many times their true size.
  explicit ScoreTransform(const AttentionOptions& options, double unit = 1)
      : cap(static_cast<Real>(options.softcap * unit)) {}

  WOOTZ_INLINE bool is_identity() const { return cap == 0; }

  WOOTZ_INLINE Real operator()(Real score) const { return cap > 0 ? cap * std::tanh(score / cap) : score; }

#ifdef __CUDACC__
  /// Scales them too.
  template <int kCount>
  WOOTZ_DEVICE void apply(float (&scores)[kCount], float scale) const {
    const float inner = __fdividef(scale, cap);
    if (cap > 0) {
#pragma unroll
      for (float& score : scores) score = cap * tanhf(score * inner);
    } else {
#pragma unroll
      for (float& score : scores) score *= scale;
    }
  }
#endif
};

/// Each head's score for no key at all. Without sinks it is -inf.
template <class T>
class Sinks {
 public:
  explicit Sinks(const AttentionOptions& options)
      : data_(options.sinks.data), wide_(options.sinks.dtype == DType::float32) {}

  WOOTZ_INLINE explicit operator bool() const { return data_ != nullptr; }

  WOOTZ_INLINE float operator[](int head) const {
    if (!data_) return -INFINITY;
    return wide_ ? static_cast<const float*>(data_)[head] : float(static_cast<const T*>(data_)[head]);
  }

 private:
  const void* data_;
  bool wide_;
};

}  // namespace wootz
