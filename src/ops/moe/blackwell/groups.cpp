#include "ops/linear/codes.h"
#include "ops/moe/blackwell/buffers.h"
#include "ops/moe/direct/layout.h"
#include "ops/moe/routing.h"

namespace wootz::blackwell {
namespace {

/// On average, for each expert.
constexpr int64_t kMostSwappedRows = 32;

/// So that 32 bits count rows of scales, which each expert pads.
constexpr int64_t kMostSlots = 1 << 24;

bool weights_suit(Family family, const ExpertWeights& w, int64_t slots) {
  const WeightSpec& spec = w.spec;
  if (!rows_aligned(16, w.weight) || !is_mappable(select(w.weight, 0, 0)) || spec.n % 8) return false;
  if (spec.format == kNvfp4Rows) return spec.k % 64 == 0 && counts_group_scales(std::max(slots, spec.n), spec.k);
  if (spec.format == WeightFormat::fp8 && family == Family::sm100) return true;
  const int64_t pitch = spec.format == WeightFormat::fp8 ? 0 : w.weight_scales.strides[1];
  const bool counted = pitch >= 0 && std::max(pitch * spec.n, slots * spec.k) < int64_t{1} << 37;
  return spec.n % 128 == 0 && spec.k % 128 == 0 && spec.block_rows == 128 && counted;
}

/// It would take another pass to measure a row.
bool has_nvfp4_scales(const MoeArgs& args) {
  const bool of_x = has_codes(args) ? rows_aligned(8, args.x) : !args.x_scales && args.gate_up.input_scales;
  return of_x && args.down.input_scales;
}

bool operands_suit(Family family, const MoeArgs& args) {
  const WeightSpec& spec = args.down.spec;
  const int64_t slots = slots_of(args);
  const bool narrow = spec.activations == Precision::fp8 || (spec.format == kNvfp4Rows && has_nvfp4_scales(args));
  return narrow && slots > 0 && !suits_direct(args) && slots <= kMostSlots &&
         weights_suit(family, args.gate_up, slots) && weights_suit(family, args.down, slots);
}

}  // namespace

bool suits(Family family, WeightFormat format, Form form, const MoeArgs& args) {
  // CUTLASS has no groups without block scales for sm_120.
  const bool stands_in = family == Family::sm120 && format == WeightFormat::fp8_block && is_fp8(args.down.spec);
  if (args.down.spec.format != format && !stands_in) return false;
  return (form == Form::wide || slots_of(args) <= kMostSwappedRows * experts_of(args)) && operands_suit(family, args);
}

const char* takes_of_experts(Family family, WeightFormat format, Form form) {
#define WOOTZ_TAKES(operands)                                                                              \
  (form == Form::swapped ? operands ", with more tokens than cuda_direct_moe and up to 32 for each expert" \
                         : operands ", with more tokens than cuda_direct_moe")
  if (format == kNvfp4Rows) return WOOTZ_TAKES("NVFP4 by NVFP4 with static scales, in multiples of 64");
  if (format == WeightFormat::fp8) return WOOTZ_TAKES("aligned FP8 by FP8 with a scale for each row");
  if (family == Family::sm120) return WOOTZ_TAKES("aligned FP8 by FP8 in multiples of 128");
  return WOOTZ_TAKES("aligned FP8 by FP8 in whole blocks");
#undef WOOTZ_TAKES
}

int64_t groups_size(const MoeArgs& args, const DeviceInfo& device) {
  return has_products(device) && operands_suit(family_of(device), args) ? GroupBuffers(args, device.sms).bytes : 0;
}

}  // namespace wootz::blackwell
