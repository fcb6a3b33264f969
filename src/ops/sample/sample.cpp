#include <array>
#include <climits>
#include <numeric>

#include "core/check.h"
#include "core/table.h"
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

void cpu_sample(Context&, const SampleArgs& args) {
  const SampleParams params(args);
  with_float_type(args.logits.dtype, [&]<class T>() {
    for (int64_t row = 0; row < args.logits.shape[0]; ++row) {
      LoneThread<T> threads{View<const T>(args.logits).row(row), params.vocabulary};
      params.out[row] = sample_row<T>(threads, params, row);
    }
  });
}

const Table<SampleArgs> kKernels("sample", {{"cuda_sample", feature::cuda, WOOTZ_IF_CUDA(cuda_sample)},
                                            {"cpu_sample", feature::cpu, cpu_sample}});

}  // namespace

void sample(Context& context, const SampleArgs& args) {
  const Check check("sample", context.device());
  check.tensor("logits", args.logits, kFloats, {kAny, kAny});
  const int64_t rows = args.logits.shape[0], vocabulary = args.logits.shape[1];
  check.that(vocabulary > 0 && vocabulary <= INT_MAX, "logits has width ", vocabulary, ", expected 1 to 2^31 - 1");
  check.tensor("out", args.out, DType::int64, {rows});
  check.optional("temperature", args.temperature.rows, DType::float32, {rows});
  check.optional("top_k", args.top_k.rows, kIndices, {rows});
  check.optional("top_p", args.top_p.rows, DType::float32, {rows});
  check.optional("min_p", args.min_p.rows, DType::float32, {rows});
  check.optional("seeds", args.seeds.rows, kIndices, {rows});
  check.optional("offsets", args.offsets.rows, kIndices, {rows});
  check.that(args.temperature.all >= 0, "temperature is ", args.temperature.all, ", expected 0 or more");
  check.that(args.top_p.all >= 0 && args.top_p.all <= 1, "top_p is ", args.top_p.all, ", expected 0 to 1");
  check.that(args.min_p.all >= 0 && args.min_p.all <= 1, "min_p is ", args.min_p.all, ", expected 0 to 1");
  check.writes("out");
  if (rows) kKernels.run(context, args);
}

}  // namespace wootz
