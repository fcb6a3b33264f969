#include <array>
#include <numeric>

#include "ops/sample/kernels.h"
#include "ops/sample/sampler.h"

namespace wootz {
namespace {

template <class T>
struct LoneThread {
  const T* logits;
  uint32_t vocabulary;
  std::array<uint64_t, kDigits> histogram{};

  template <class Visit>
  void for_each(Visit visit) const {
    for (uint32_t i = 0; i < vocabulary; ++i) visit(i, float(logits[i]));
  }

  static uint64_t max(uint64_t value) { return value; }
  void clear() { histogram.fill(0); }
  void add(uint32_t digit, uint32_t weight) { histogram[digit] += weight; }
  uint64_t total() const { return std::reduce(histogram.begin(), histogram.end()); }

  uint32_t find(uint64_t& target) const {
    uint32_t digit = kDigits - 1;
    for (; digit > 0 && histogram[digit] <= target; --digit) target -= histogram[digit];
    return digit;
  }
};

}  // namespace

void cpu_sample(Context&, const SampleArgs& args) {
  const SampleParams params(args);
  with_float_type(args.logits.dtype, [&]<class T>() {
    for (int64_t row = 0; row < args.logits.shape[0]; ++row) {
      LoneThread<T> threads{View<const T>(args.logits).row(row), params.vocabulary};
      params.out[row] = sample_row<T>(threads, params, row);
    }
  });
}

}  // namespace wootz
