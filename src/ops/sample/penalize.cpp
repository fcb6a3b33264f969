#include <algorithm>
#include <climits>
#include <cmath>

#include "core/check.h"
#include "core/table.h"
#include "ops/sample/penalties.h"

namespace wootz {
namespace {

void cpu_penalize(Context& context, const PenalizeArgs& args) {
  const Penalties p(args);
  const Check check("penalize", context.device());
  auto check_lengths = [&](const char* name, const Tensor& given) {
    for (int64_t i = 0; given && i < given.shape[0]; ++i) {
      const int64_t length = Indices(given)[i];
      check.that(length >= 0 && length <= p.capacity, name, " has ", length, " at ", i, ", expected 0 to ", p.capacity);
    }
  };
  check_lengths("lengths", args.lengths), check_lengths("prompt_lengths", args.prompt_lengths);

  std::vector<uint32_t> tallies;
  with_float_type(args.logits.dtype, [&]<class T>() {
    for (int64_t row = 0; row < args.logits.shape[0]; ++row) {
      tallies.assign(p.vocabulary, 0);
      p.for_each_token(row, 0, 1, [&](int64_t token, bool in_prompt) {
        if (token >= 0 && token < p.vocabulary) in_prompt ? tallies[token] |= kInPrompt : ++tallies[token];
      });
      T* logits = View<T>(args.logits).row(row);
      for (int64_t token = 0; token < p.vocabulary; ++token) p.apply(row, tallies[token], logits[token]);
    }
  });
}

const Table<PenalizeArgs> kKernels("penalize", {{"cuda_penalize", feature::cuda, WOOTZ_IF_CUDA(cuda_penalize)},
                                                {"cpu_penalize", feature::cpu, cpu_penalize}});

}  // namespace

void penalize(Context& context, const PenalizeArgs& args) {
  const Check check("penalize", context.device());
  check.tensor("logits", args.logits, kFloats, {kAny, kAny});
  check.tensor("history", args.history, kIndices, {kAny, kAny});
  const int64_t rows = args.logits.shape[0], requests = args.history.shape[0];
  check.that(requests ? rows % requests == 0 : rows == 0, "history has ", requests,
             " requests, expected a divisor of the ", rows, " rows");
  check.that(std::max(args.logits.shape[1], args.history.shape[1]) <= INT_MAX, "logits has width ",
             args.logits.shape[1], " and history ", args.history.shape[1], ", expected both under 2^31");
  check.tensor("lengths", args.lengths, kIndices, {rows});
  check.optional("prompt_lengths", args.prompt_lengths, kIndices, {requests});
  auto check_penalty = [&](const char* name, const PerRow<double>& penalty) {
    check.optional(name, penalty.rows, DType::float32, {rows});
    check.that(std::isfinite(static_cast<float>(penalty.all)), name, " is ", penalty.all, ", expected a finite number");
  };
  check_penalty("repetition_penalty", args.repetition_penalty);
  check_penalty("presence_penalty", args.presence_penalty);
  check_penalty("frequency_penalty", args.frequency_penalty);
  check.that(args.repetition_penalty.rows || args.repetition_penalty.all > 0, "repetition_penalty is ",
             args.repetition_penalty.all, ", expected more than 0");
  check.writes("logits");
  if (args.logits.elements()) kKernels.run(context, args);
}

}  // namespace wootz
