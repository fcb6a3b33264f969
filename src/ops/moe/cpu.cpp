// On the CPU each expert's tokens are gathered, and go through the kernel of `linear` twice.

#include <algorithm>
#include <span>
#include <vector>

#include "epilogue/rounding.h"
#include "formats/scales.h"
#include "gemm/kernels.h"
#include "gemm/routing.h"
#include "ops/moe/kernels.h"

namespace wootz {
namespace {

/// Rounds a row in place, to values that T holds exactly, and gives a scale for each K block.
void round_row(std::span<float> row, float* scales, const Rounding& rounding, int expert) {
  auto part = [&](size_t first, size_t count) { return row.subspan(first, std::min(count, row.size() - first)); };
  auto measure = [&](std::span<float> values) {
    float largest = 0;
    for (float value : values) largest = fmaxf(largest, fabsf(value));
    return rounding.measured_scale(largest);
  };
  const float row_scale = rounding.measures() ? measure(row) : rounding.fixed_scale(expert);
  for (size_t first = 0; first < row.size(); first += kFp8BlockK) {
    const auto k_block = part(first, kFp8BlockK);
    const float scale = *scales++ = rounding.by_group ? measure(k_block) : row_scale;
    if (rounding.precision != Precision::fp8) continue;
    for (float& value : k_block) value = float(E4M3(rounding.fixed ? value * (1 / scale) : value / scale));
  }
  for (size_t first = 0; rounding.precision == Precision::nvfp4 && first < row.size(); first += kNvfp4Group) {
    const auto group = part(first, kNvfp4Group);
    uint32_t largest = 0;
    for (float value : group) largest = std::max(largest, magnitude_bits(value));
    Rounding::to_nvfp4(group.data(), static_cast<int>(group.size()), largest, row_scale);
  }
}

/// One expert's GEMM with `count` rows. `fill(i, values, scales)` gives a row, and any scales that it comes with.
template <class T, class Fill>
std::vector<float> project(Context& context, const ExpertWeights& weights, int expert, const Rounding& rounding,
                           DType dtype, int64_t count, Fill fill) {
  const int64_t n = weights.spec.n, k = weights.spec.k, k_blocks = ceil_div(k, kFp8BlockK);
  std::vector<T> x(count * k);
  std::vector<float> row(k), scales(count * k_blocks), acc(count * n);
  for (int64_t i = 0; i < count; ++i) {
    fill(i, std::span(row), std::span(scales).subspan(i * k_blocks, k_blocks));
    if (rounding.rounds()) round_row(row, &scales[i * k_blocks], rounding, expert);
    std::ranges::transform(row, x.begin() + i * k, [](float value) { return T(value); });
  }
  const bool scaled = weights.spec.activations != Precision::unquantized;
  cpu_linear(context,
             {.out = Tensor::dense(acc.data(), DType::float32, {}, {count, n}),
              .x = Tensor::dense(x.data(), dtype, {}, {count, k}),
              .weight = select(weights.weight, 0, expert),
              .spec = weights.spec,
              .bias = select(weights.bias, 0, expert),
              .weight_scales = select(weights.weight_scales, 0, expert),
              .x_scales = scaled ? Tensor::dense(scales.data(), DType::float32, {}, {count, k_blocks}) : Tensor{}});
  return acc;
}

template <class T>
void run(Context& context, const MoeArgs& args) {
  const Routing routing(args);
  const int64_t hidden = args.down.spec.n, width = args.down.spec.k;
  std::vector<std::vector<int>> slots_by_expert(routing.experts);
  for (int slot = 0; slot < routing.slots; ++slot) {
    if (const int expert = routing.expert_of(slot); expert >= 0) slots_by_expert[expert].push_back(slot);
  }

  std::vector<T> results(routing.slots * hidden);
  for (int expert = 0; expert < routing.experts; ++expert) {
    const std::vector<int>& slots = slots_by_expert[expert];
    if (slots.empty()) continue;
    auto fill_x = [&](int64_t i, std::span<float> row, std::span<float> scales) {
      const int token = routing.token_of(slots[i]);
      auto upcast = [&](const auto* from) {
        std::transform(from, from + hidden, row.begin(), [](auto v) { return float(v); });
      };
      args.x.dtype == DType::float8_e4m3 ? upcast(View<const E4M3>(args.x).row(token))
                                         : upcast(View<const T>(args.x).row(token));
      for (int64_t c = 0; args.x_scales && c < std::ssize(scales); ++c)
        scales[c] = *TokenScales(args.x_scales).at(token, c);
    };
    const int64_t count = std::ssize(slots);
    const auto sides = project<T>(context, args.gate_up, expert, Rounding::of_x(args), args.out.dtype, count, fill_x);
    auto fill_hidden = [&, gate = gate_of(args)](int64_t i, std::span<float> row, std::span<float>) {
      const float* own = &sides[2 * i * width];
      for (int64_t j = 0; j < width; ++j) row[j] = rounded<T>(gate(own[j], own[width + j]));
    };
    const auto acc =
        project<T>(context, args.down, expert, Rounding::of_hidden(args), args.out.dtype, count, fill_hidden);
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t j = 0; j < hidden; ++j) results[slots[i] * hidden + j] = T(acc[i * hidden + j]);
    }
  }

  for (int token = 0; token < routing.tokens; ++token) {
    std::vector<float> acc(hidden);
    for (int choice = 0, slot = token * routing.token_slots; choice < routing.token_slots; ++choice, ++slot) {
      if (routing.expert_of(slot) < 0) continue;
      const float weight = routing.weight_of(token, choice);
      for (int64_t j = 0; j < hidden; ++j) acc[j] += weight * float(results[slot * hidden + j]);
    }
    for (int64_t j = 0; j < hidden; ++j) {
      View<T>(args.out).row(token)[j] = T(acc[j] + (args.residual ? float(View<T>(args.residual).row(token)[j]) : 0));
    }
  }
}

}  // namespace

void cpu_moe(Context& context, const MoeArgs& args) {
  with_float_type(args.out.dtype, [&]<class T>() { run<T>(context, args); });
}

}  // namespace wootz
