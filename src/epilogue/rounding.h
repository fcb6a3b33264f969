// How activations reach a weight's precision inside `moe` and `step`. The codes and scales are those of `quantize`.
#pragma once

#include "epilogue/quantizer.h"
#include "formats/format.h"
#include "wootz/moe.h"

namespace wootz {

struct Rounding {
  Precision precision;  ///< Unquantized also where the caller has done it.
  const float* fixed;
  int64_t fixed_stride;
  bool by_group, power_of_two;

  /// Of FP8 by one given scale, by tokens or by K blocks.
  explicit Rounding(const Quantizer& q)
      : precision(q.format == Quantization::none ? Precision::unquantized : Precision::fp8),
        fixed(data_of<const float>(q.scale)),
        fixed_stride(0),
        by_group(q.format == Quantization::fp8_group),
        power_of_two(q.power_of_two != 0) {}

  static Rounding of_x(const MoeArgs& args) { return {args.gate_up, !args.x_scales, 0}; }
  static Rounding of_hidden(const MoeArgs& args) { return {args.down, true, args.down.input_scales.strides[0]}; }

  WOOTZ_INLINE bool rounds() const { return precision != Precision::unquantized; }

  /// Whether a row's scale follows from its largest magnitude.
  WOOTZ_INLINE bool measures() const { return rounds() && !by_group && !fixed; }

  WOOTZ_INLINE float fixed_scale(int expert) const { return fixed ? fixed[expert * fixed_stride] : 1; }

  /// Of a row, or `by_group`, of a K block.
  WOOTZ_INLINE float measured_scale(float largest) const {
    if (precision == Precision::nvfp4) return fmaxf(largest, kLeastMaximum) / (E2M1::kMax * E4M3::kMax);
    return measured_fp8_scale(largest, by_group ? Quantization::fp8_group : Quantization::fp8_token, power_of_two);
  }

  /// Makes one group's values, or some of them, into codes times the group's scale, which is exact in 16 bits.
  WOOTZ_INLINE static void to_nvfp4(float* values, int count, uint32_t largest_bits, float global) {
    const float scale = float(Recipe::nvfp4_scale(bit_cast<float>(largest_bits), global)), step = scale * global;
    for (int i = 0; i < count; ++i) values[i] = (step > 0 ? float(E2M1(values[i] / step)) : 0) * scale;
  }

 private:
  Rounding(const ExpertWeights& weights, bool wanted, int64_t fixed_stride)
      : precision(wanted ? weights.spec.activations : Precision::unquantized),
        fixed(rounds() ? data_of<const float>(weights.input_scales) : nullptr),
        fixed_stride(fixed_stride),
        by_group(rounds() && !fixed && info_of(weights.spec).block_scales),
        power_of_two(weights.spec.power_of_two != 0) {}
};

}  // namespace wootz
