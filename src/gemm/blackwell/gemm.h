// FP8 by FP8 and NVFP4 by NVFP4 on Blackwell's tensor cores, with CUTLASS. None has run on hardware.
#pragma once

#include "epilogue/epilogue.h"
#include "formats/formats.h"
#include "gemm/kernels.h"

namespace wootz::blackwell {

enum class Family { sm100, sm120 };

constexpr bool is_built(Family family) {
  constexpr bool kBuilt[] = {WOOTZ_WITH_SM100, WOOTZ_WITH_SM120};
  return kBuilt[static_cast<int>(family)];
}

constexpr bool kAnyIsBuilt = is_built(Family::sm100) || is_built(Family::sm120);

enum class Form {
  wide,     ///< To bfloat16, with scales, bias and residual.
  swapped,  ///< The same, with the weight as the operand whose tiles are high, so that few tokens fill theirs.
  sums,     ///< The bare sums in float32. A second kernel makes any other kind of result from those.
};

/// Of one term of a sum.
struct Coordinates {
  int token, row, column;
};

/// What CUTLASS makes of some arguments, and where it would find a term. It needs no GPU, and is for tests.
struct Inspection {
  struct Operand {
    const void* code;
    const void* scale;  ///< If the main loop has any.
  };

  bool implementable;
  int64_t shared_memory, workspace;
  Operand x, weight;
  const void* out;
  int tokens;
};

/// The build instantiates one for each row of a table.
template <Family kFamily, class Format, Form kForm>
struct Gemm {
  static void launch(Context& context, const LinearArgs& args);
  static Inspection inspect(const LinearArgs& args, Coordinates at);
};

bool suits(Family family, const FormatInfo& format, Form form, const LinearArgs& args);

inline constexpr Features kTensorCores = feature::tcgen05 | feature::block_scaled_mma;

constexpr Features needs_of(Family family) {
  return feature::bulk_copy |
         (family == Family::sm100 ? feature::tcgen05 | feature::clusters : feature::block_scaled_mma);
}

inline Family family_of(const DeviceInfo& device) {
  return device.features & feature::tcgen05 ? Family::sm100 : Family::sm120;
}

/// CUTLASS wants whole vectors of 16 bytes, and TMA wants rows in order. An absent matrix will do.
bool is_describable(const Tensor& matrix);

/// Whether 32 bits can count the NVFP4 scales of such a matrix, with their padding.
inline bool counts_group_scales(int64_t rows, int64_t k) {
  return (rows + 128) * (k / kNvfp4Group + 4) < int64_t{1} << 31;
}

inline bool has_gemms(const DeviceInfo& device) { return (device.features & kTensorCores) && !device.batch_invariant; }

/// The bytes of float32 sums that the arguments need on this device, or 0.
int64_t sums_size(const LinearArgs& args, const DeviceInfo& device);

using Launcher = void (*)(Context&, const LinearArgs&);
using Finisher = void (*)(Context&, const LinearArgs&, const Tensor& sums);

/// A slice of tokens at a time, `multiply` writes sums to the workspace and `finish` takes them through the epilogue.
void through_sums(Context& context, const LinearArgs& args, Launcher multiply, Finisher finish);

void cuda_finish(Context& context, const LinearArgs& args, const Tensor& sums);

/// `suits`, in words.
std::string takes(Family family, const FormatInfo& format, Form form);

template <Family kFamily, class Format, Form kForm>
Kernel<LinearArgs> row(const char* name) {
  Launcher launch = nullptr;
  if constexpr (is_built(kFamily)) {
    using Own = Gemm<kFamily, Format, kForm>;
    if constexpr (kForm == Form::sums) {
      launch = [](Context& context, const LinearArgs& args) { through_sums(context, args, Own::launch, cuda_finish); };
    } else {
      launch = Own::launch;
    }
  }
  return {name,
          needs_of(kFamily),
          launch,
          [](const LinearArgs& args) { return suits(kFamily, Format::kInfo, kForm, args); },
          takes(kFamily, Format::kInfo, kForm),
          kVaries | kUnproven,
          kTakesCodes};
}

/// From bare sums to results. An item is a pair of rows for a few tokens, which share its scales and bias.
struct FinishJob {
  static constexpr int kTokens = 8;

  Epilogue epilogue;
  View<const float> sums;
  int64_t tokens, pairs;

  FinishJob(const LinearArgs& args, const Tensor& sums)
      : epilogue(args), sums(sums), tokens(sums.shape[0]), pairs(args.spec.n / 2) {}

  int64_t items() const { return ceil_div(tokens, kTokens) * pairs; }

  WOOTZ_INLINE void operator()(int64_t item) const {
    const int64_t pair = item % pairs, first = item / pairs * kTokens;
    const auto rows = epilogue.rows_of(pair), columns = epilogue.columns_of(pair);
    const auto scales = epilogue.load_row_scales(pair);
    const auto biases = epilogue.load_bias(pair);
    const float out_scale = epilogue.load_out_scale();

    // All loads come first, because the compiler cannot move one above a store.
    float scaled[kTokens][2];
    Epilogue::Raw residuals[kTokens];
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const int64_t token = clamp<int64_t>(first + i, 0, tokens - 1);
      const float own = epilogue.load_token_scale(token);
      for (int side = 0; side < 2; ++side)
        scaled[i][side] = sums.row(token)[rows.side[side]] * (scales.side[side] * own);
      residuals[i] = epilogue.load_residual(token, columns);
    }
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      if (first + i >= tokens) break;
      epilogue.store(epilogue.out.row(first + i), columns, scaled[i][0], scaled[i][1], biases, residuals[i], out_scale);
    }
  }
};

}  // namespace wootz::blackwell
