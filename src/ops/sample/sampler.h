// Sampling without a sort, and in integers, so that no sum depends on the order in which threads add to it.
//
// Top-k, top-p and the draw itself are one question: going through the tokens by falling key, at which key does their
// total weight pass a target? A radix search answers it in a pass over the row for each 11 bits of the key.
#pragma once

#include "ops/sample/kernels.h"

namespace wootz {

inline constexpr int kDigitBits = 11;
inline constexpr int kDigits = 1 << kDigitBits;

/// The first 64 bits of Philox4x32-10 (Salmon et al., 2011) with key `seed` and counter `offset`.
WOOTZ_INLINE uint64_t philox(uint64_t seed, uint64_t offset) {
  auto low = [](uint64_t x) { return static_cast<uint32_t>(x); };
  auto high = [](uint64_t x) { return static_cast<uint32_t>(x >> 32); };
  uint32_t a = low(offset), b = high(offset), c = 0, d = 0, key0 = low(seed), key1 = high(seed);
  for (int round = 0; round < 10; ++round, key0 += 0x9E3779B9, key1 += 0xBB67AE85) {
    const uint64_t first = uint64_t{0xD2511F53} * a, second = uint64_t{0xCD9E8D57} * c;
    a = high(second) ^ b ^ key0, b = low(second), c = high(first) ^ d ^ key1, d = low(first);
  }
  return uint64_t{b} << 32 | a;
}

/// An integer that sorts as the logit does. NaN counts as -inf, and -0 as 0.
WOOTZ_INLINE uint32_t rank_of(float logit) {
  const auto bits = bit_cast<uint32_t>(fmaxf(logit, -INFINITY) + 0.0f);
  return bits >> 31 ? -bits : bits | 1U << 31;
}

WOOTZ_INLINE float logit_of(uint32_t rank) { return bit_cast<float>(rank >> 31 ? rank ^ 1U << 31 : -rank); }

struct SampleParams {
  RealSetting temperature, top_p, min_p;
  WholeSetting top_k, seeds, offsets;
  int64_t* out;
  uint32_t vocabulary;
  int index_bits;
  bool strict;

  explicit SampleParams(const SampleArgs& args)
      : temperature(args.temperature),
        top_p(args.top_p),
        min_p(args.min_p),
        top_k(args.top_k),
        seeds(args.seeds),
        offsets(args.offsets),
        out(data_of<int64_t>(args.out)),
        vocabulary(static_cast<uint32_t>(args.logits.shape[1])),
        index_bits(static_cast<int>(std::bit_width(vocabulary))),
        strict(args.strict != 0) {}
};

struct Weighted {
  uint32_t key, weight;
};

/// The key at which the weights, summed by falling key, first exceed `target_of(their total)`, which is below that
/// total. Keys differ only in their top `bits`. A `Threads` is the threads that share a row:
///
///   for_each(visit)         calls visit(index, logit) for each token, in any order and on any of its threads
///   max(value)              the largest of its threads' values
///   clear(), add(d, w)      a histogram of kDigits weights
///   total()                 ends the adding, and gives the histogram's sum
///   find(target)            the digit at which the falling sum exceeds `target`, and what then is left of `target`
template <class Threads, class Weigh, class Target>
WOOTZ_INLINE uint32_t search(Threads& threads, int bits, Weigh weigh, Target target_of) {
  uint32_t found = 0;
  uint64_t target = 0;
  for (int known = 0; known < bits; known += kDigitBits) {
    const uint32_t mask = ~(~0U >> known);
    threads.clear();
    threads.for_each([&](uint32_t index, float logit) {
      const Weighted token = weigh(index, logit);
      if (token.weight && (token.key & mask) == found)
        threads.add(token.key << known >> (32 - kDigitBits), token.weight);
    });
    const uint64_t total = threads.total();
    if (known == 0) target = target_of(total);
    found |= threads.find(target) << (32 - kDigitBits) >> known;
  }
  return found;
}

template <class T, class Threads>
WOOTZ_INLINE int64_t sample_row(Threads& threads, const SampleParams& p, int64_t row) {
  const float instead_of_nan = p.strict ? INFINITY : NAN;  // `fminf` gives it for NaN, and any other logit as it is.
  uint32_t best_rank = 0, best_index = 0;
  threads.for_each([&](uint32_t index, float logit) {
    const uint32_t rank = rank_of(fminf(logit, instead_of_nan));
    if (rank > best_rank) best_rank = rank, best_index = index;
  });
  const uint64_t best = threads.max(uint64_t{best_rank} << 32 | ~best_index);
  const float largest = logit_of(best >> 32), temperature = p.temperature[row], top_p = p.top_p[row];
  const int64_t top_k = p.top_k[row];
  if (p.strict && fabsf(largest) == INFINITY) return -1;
  if (!(temperature > 0) || top_k == 1 || fabsf(largest) == INFINITY) return ~static_cast<uint32_t>(best);

  // Odds against the likeliest token, in steps of 2^-31. Tokens below the rank `least` have none.
  uint32_t least = 0;
  const float slope = fminf(1.442695041f / temperature, 3e38f);
  auto odds = [&](float logit) {
    const float power = exp2f((logit - largest) * slope + 31);
    return rank_of(logit) >= least && power >= 1 ? static_cast<uint32_t>(power) : 0;
  };
  constexpr int kRankBits = sizeof(T) == 4 ? 32 : 2 * kDigitBits;
  if (top_k > 1 && top_k < p.vocabulary) {
    least = search(
        threads, kRankBits,
        [](uint32_t, float logit) {
          return Weighted{rank_of(logit), 1};
        },
        [&](uint64_t) { return top_k - 1; });
  }
  auto share_of = [](uint64_t total, double share) { return static_cast<double>(total) * share; };
  if (top_p < 1) {
    least = search(
        threads, kRankBits,
        [&](uint32_t, float logit) {
          return Weighted{rank_of(logit), odds(logit)};
        },
        [&](uint64_t total) { return static_cast<uint64_t>(fmax(ceil(share_of(total, top_p)) - 1, 0.0)); });
  }

  // Any order serves for the draw. With the index's low bits first, neighbours add to different digits.
  const uint64_t seed = p.seeds[row] + (p.seeds.per_row ? 0 : static_cast<uint64_t>(row));
  const double uniform = static_cast<double>(philox(seed, p.offsets[row]) >> 12) * 0x1p-52;
  const auto least_odds = static_cast<uint32_t>(fminf(fmaxf(p.min_p[row], 0), 1) * static_cast<float>(odds(largest)));
  const int high_bits = p.index_bits > kDigitBits ? p.index_bits - kDigitBits : 0;
  constexpr int kRest = 32 - kDigitBits;
  auto key_of = [&](uint32_t index) { return index << kRest | index >> kDigitBits << (kRest - high_bits); };
  const uint32_t key = search(
      threads, p.index_bits,
      [&](uint32_t index, float logit) {
        const uint32_t own = odds(logit);
        return Weighted{key_of(index), own < least_odds ? 0 : own};
      },
      [&](uint64_t total) { return static_cast<uint64_t>(share_of(total, uniform)); });
  return key >> kRest | (key & ((1U << kRest) - 1)) >> (kRest - high_bits) << kDigitBits;
}

}  // namespace wootz
