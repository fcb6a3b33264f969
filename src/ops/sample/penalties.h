// The penalties of one row, which the CPU and the GPU share. A token's tally says how it came before.
#pragma once

#include "ops/sample/kernels.h"

namespace wootz {

void cuda_penalize(Context& context, const PenalizeArgs& args);

/// The bit of a tally for a token of the prompt. The others count its times as a new token.
inline constexpr uint32_t kInPrompt = 1U << 31;

struct Penalties {
  Indices history, lengths, prompt_lengths;
  RealSetting repetition, presence, frequency;
  int64_t vocabulary, history_stride, capacity, request_rows;

  explicit Penalties(const PenalizeArgs& args)
      : history(args.history),
        lengths(args.lengths),
        prompt_lengths(args.prompt_lengths),
        repetition(args.repetition_penalty),
        presence(args.presence_penalty),
        frequency(args.frequency_penalty),
        vocabulary(args.logits.shape[1]),
        history_stride(args.history.strides[0]),
        capacity(args.history.shape[1]),
        request_rows(args.logits.shape[0] / args.history.shape[0]) {}

  /// Calls `visit(token, whether it is of the prompt)` for the share of a row's history that falls to `lane`.
  template <class Visit>
  WOOTZ_INLINE void for_each_token(int64_t row, int lane, int lanes, Visit visit) const {
    const int64_t request = row / request_rows, length = clamp<int64_t>(lengths[row], 0, capacity);
    const int64_t prompt = prompt_lengths.data ? prompt_lengths[request] : 0;
#pragma unroll 4
    for (int64_t i = lane; i < length; i += lanes) visit(history[request * history_stride + i], i < prompt);
  }

  template <class T>
  WOOTZ_INLINE void apply(int64_t row, uint32_t tally, T& logit) const {
    if (tally == 0) return;
    const float value = float(logit), times = static_cast<float>(tally & ~kInPrompt);
    const float scaled = value < 0 ? value * repetition[row] : value / repetition[row];
    logit = T(times > 0 ? scaled - frequency[row] * times - presence[row] : scaled);
  }
};

}  // namespace wootz
