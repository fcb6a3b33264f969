// How a kernel's vectors leave it: as they are, or quantised. Neighbouring lanes must hold neighbouring vectors.
#pragma once

#include "device/mma.cuh"
#include "device/reduce.cuh"
#include "device/vector.cuh"
#include "epilogue/quantizer.h"

namespace wootz {

/// The first two have short kernels of their own. With few tokens, each leap over other formats' code is a wait.
enum class Writes {
  values,
  codes,  ///< FP8 by one given scale.
  anything,
};

/// For one token, after the PDL wait.
template <class Values, Writes kWrites>
class RowWriter {
  using T = typename Values::Value;
  static constexpr int kCount = Values::kCount;

 public:
  WOOTZ_DEVICE RowWriter(const Recipe& recipe, int64_t token)
      : r(recipe), token(token), row(r.out.row(token)), scale(kWrites == Writes::values ? 0 : r.load_given()) {}

  /// If so, the block must `measure` all of the row, and then all its threads must `settle`, before any `write`.
  WOOTZ_DEVICE bool measures() const { return kWrites == Writes::anything && r.format == Quantization::fp8_token; }

  WOOTZ_DEVICE void measure(const Values& values) { largest = fmaxf(largest, largest_of(values)); }

  WOOTZ_DEVICE void settle() { settle(block_reduce(largest, Max{})); }

  /// In place of both, for a kernel that has measured the row itself.
  WOOTZ_DEVICE void settle(float largest_of_row) {
    scale = r.fp8_scale(largest_of_row, scale);
    if (threadIdx.x == 0) r.scales(token, 0) = scale;
  }

  /// By whole warps. Values past the row's end must be zero.
  WOOTZ_DEVICE void write(const Values& values, int64_t column) const {
    if constexpr (kWrites == Writes::values) {
      values.store(reinterpret_cast<T*>(row), column, r.width);
    } else if constexpr (kWrites == Writes::codes) {
      store_codes(column, [&](int i) { return float(values[i]) * (1 / scale); });
    } else if (r.format == Quantization::nvfp4) {
      write_nvfp4(values, column);
    } else {
      write_fp8(values, column);
    }
  }

  WOOTZ_DEVICE static float largest_of(const Values& values) {
    float result = 0;
    for (int i = 0; i < kCount; ++i) result = fmaxf(result, fabsf(float(values[i])));
    return result;
  }

 private:
  WOOTZ_DEVICE void write_fp8(const Values& values, int64_t column) const {
    float own = scale;
    if (r.format == Quantization::fp8_group) {
      const int group = static_cast<int>(r.group_columns);
      float most = largest_of(values);
      for (int lanes = 1; lanes * kCount < group; lanes *= 2) most = fmaxf(most, __shfl_xor_sync(~0U, most, lanes));
      own = r.fp8_scale(most, scale);
      if ((column & (group - 1)) == 0 && column < r.width) r.scales(token, column >> (__ffs(group) - 1)) = own;
    }
    if (r.format != Quantization::fp8_static) return store_codes(column, [&](int i) { return float(values[i]) / own; });
    store_codes(column, [&](int i) { return float(values[i]) * inverse_scale(r, token, column + i); });
  }

  template <class Scaled>
  WOOTZ_DEVICE void store_codes(int64_t column, Scaled scaled) const {
    uint16_t pairs[kCount / 2];
    for (int i = 0; i < kCount / 2; ++i) pairs[i] = make_e4m3_pair(scaled(2 * i), scaled(2 * i + 1));
    bit_cast<typename Values::template Of<char>>(pairs).store(row, column, r.width);
  }

  __device__ __noinline__ static float inverse_scale(const Recipe& r, int64_t token, int64_t column) {
    return column < r.width ? 1 / r.static_scale(token, column) : 0;
  }

  WOOTZ_DEVICE void write_nvfp4(const Values& values, int64_t column) const {
    uint32_t most = 0;
    for (int i = 0; i < kCount; ++i) most = max(most, magnitude_bits(float(values[i])));
    const E4M3 own = Recipe::nvfp4_scale(bit_cast<float>(warp_reduce<kNvfp4Group / kCount>(most, Max{})), scale);
    if (column % kNvfp4Group == 0 && column / kNvfp4Group < r.scale_columns)
      r.narrow_scales(token, column / kNvfp4Group) = own;
    typename Values::template Of<char, kCount / 2> codes;
    for (int i = 0; i < kCount / 2; ++i) {
      codes[i] = Recipe::nvfp4_codes(float(values[2 * i]), float(values[2 * i + 1]), float(own) * scale);
    }
    codes.store(row, column / 2, round_up(r.width, kNvfp4Group) / 2);
  }

  const Recipe& r;
  const int64_t token;
  char* const row;
  float scale, largest = 0;
};

/// Swizzled scales have rows past the last token. A kernel gives each a block that calls this.
WOOTZ_DEVICE void write_padding(const Recipe& r, int64_t row) {
  for (int64_t i = threadIdx.x; i < r.scale_columns; i += blockDim.x) r.narrow_scales(row, i) = E4M3{};
}

/// Calls `body.operator()<kWrites>()`.
#pragma nv_exec_check_disable
template <class Body>
WOOTZ_INLINE void with_writes(const Recipe& recipe, Body&& body) {
  if (recipe.format == Quantization::none) return body.template operator()<Writes::values>();
  if (recipe.format == Quantization::fp8_static && recipe.one_given) return body.template operator()<Writes::codes>();
  body.template operator()<Writes::anything>();
}

/// Calls `body.operator()<Values, kWrites>()`. `Settings::variant` 1 asks for 256-bit vectors on any card.
template <class Body, class... Tensors>
void with_writer_type(const Context& context, const Recipe& recipe, Body&& body, const Tensors&... tensors) {
  auto with_values = [&]<class Values>() {
    with_writes(recipe, [&]<Writes kWrites>() { body.template operator()<Values, kWrites>(); });
  };
  if ((context.info().features & feature::wide_access) || context.settings().variant == 1) {
    return with_vector_type<32>(with_values, recipe.width, tensors...);
  }
  with_vector_type(with_values, recipe.width, tensors...);
}

}  // namespace wootz
