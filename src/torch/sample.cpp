#include "torch/binding.h"

namespace wootz::binding {
namespace {

void sample(const TorchTensor& out, const TorchTensor& logits, double temperature, const MaybeTensor& row_temperature,
            int64_t top_k, const MaybeTensor& row_top_k, double top_p, const MaybeTensor& row_top_p, int64_t seed,
            const MaybeTensor& row_seed, int64_t offset, const MaybeTensor& row_offset, double min_p,
            const MaybeTensor& row_min_p, bool strict) {
  wootz::sample(context_of(logits), {.out = view(out),
                                     .logits = view(logits),
                                     .temperature = {temperature, view(row_temperature)},
                                     .top_k = {top_k, view(row_top_k)},
                                     .top_p = {top_p, view(row_top_p)},
                                     .seeds = {seed, view(row_seed)},
                                     .offsets = {offset, view(row_offset)},
                                     .min_p = {min_p, view(row_min_p)},
                                     .strict = strict});
}

void penalize(const TorchTensor& logits, const TorchTensor& history, const TorchTensor& lengths,
              const MaybeTensor& prompt_lengths, double repetition, const MaybeTensor& row_repetition, double presence,
              const MaybeTensor& row_presence, double frequency, const MaybeTensor& row_frequency) {
  wootz::penalize(context_of(logits), {.logits = view(logits),
                                       .history = view(history),
                                       .lengths = view(lengths),
                                       .prompt_lengths = view(prompt_lengths),
                                       .repetition_penalty = {repetition, view(row_repetition)},
                                       .presence_penalty = {presence, view(row_presence)},
                                       .frequency_penalty = {frequency, view(row_frequency)}});
}

const Op kOps[] = {
    {"sample(Tensor(a!) out, Tensor logits, float temperature, Tensor? row_temperature, SymInt top_k, "
     "Tensor? row_top_k, float top_p, Tensor? row_top_p, SymInt seed, Tensor? row_seed, SymInt offset, "
     "Tensor? row_offset, float min_p, Tensor? row_min_p, bool strict) -> ()",
     WOOTZ_BOX(sample)},
    {"penalize(Tensor(a!) logits, Tensor history, Tensor lengths, Tensor? prompt_lengths, float repetition, "
     "Tensor? row_repetition, float presence, Tensor? row_presence, float frequency, Tensor? row_frequency) -> ()",
     WOOTZ_BOX(penalize)}};

}  // namespace
}  // namespace wootz::binding
