#include <climits>

#include "core/check.h"
#include "core/table.h"
#include "ops/sample/kernels.h"

namespace wootz {
namespace {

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
