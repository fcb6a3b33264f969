#include "ops/moe/blackwell.h"
#include "core/carver.h"
#include "formats/formats.h"
#include "gemm/decode_moe/config.h"
#include "gemm/operands.h"
#include "gemm/routing.h"

namespace wootz::blackwell {
namespace {

/// On average, for each expert.
constexpr int64_t kMostSwappedRows = 32;

/// So that 32 bits count rows of scales, which each expert pads.
constexpr int64_t kMostSlots = 1 << 24;

bool weights_suit(Family family, const ExpertWeights& w, int64_t slots) {
  const WeightSpec& spec = w.spec;
  if (!rows_aligned(16, w.weight) || !is_describable(select(w.weight, 0, 0)) || spec.n % 8) return false;
  if (info_of(spec).has_group_scales()) return spec.k % 64 == 0 && counts_group_scales(std::max(slots, spec.n), spec.k);
  if (!info_of(spec).block_scales && family == Family::sm100) return true;
  const int64_t pitch = !info_of(spec).block_scales ? 0 : w.weight_scales.strides[1];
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
  const bool narrow =
      spec.activations == Precision::fp8 || (info_of(spec).has_group_scales() && has_nvfp4_scales(args));
  return narrow && slots > 0 && !args.gate_up.bias && !args.down.bias && !suits_decode(args) && slots <= kMostSlots &&
         weights_suit(family, args.gate_up, slots) && weights_suit(family, args.down, slots);
}

}  // namespace

bool suits(Family family, const FormatInfo& format, Form form, const MoeArgs& args) {
  // CUTLASS has no groups without block scales for sm_120.
  const bool stands_in = family == Family::sm120 && format.block_scales && info_of(args.down.spec).promotes();
  if (&info_of(args.down.spec) != &format && !stands_in) return false;
  return (form == Form::wide || slots_of(args) <= kMostSwappedRows * experts_of(args)) && operands_suit(family, args);
}

std::string takes_of_experts(Family family, const FormatInfo& format, Form form) {
  std::string operands =
      family == Family::sm120 ? "aligned FP8 by FP8 in multiples of 128" : "aligned FP8 by FP8 in whole blocks";
  if (!format.block_scales) operands = "aligned FP8 by FP8 with a scale for each row";
  if (format.has_group_scales()) operands = "NVFP4 by NVFP4 with static scales, in multiples of 64";
  return operands + ", with more tokens than cuda_direct_moe" +
         (form == Form::swapped ? " and up to 32 for each expert" : "");
}

int64_t groups_size(const MoeArgs& args, const DeviceInfo& device) {
  return has_gemms(device) && operands_suit(family_of(device), args) ? GroupBuffers(args, device.sms).bytes : 0;
}

GroupBuffers::GroupBuffers(const MoeArgs& args, int64_t sms) : Buffers(args) {
  const WeightSpec &first = args.gate_up.spec, &second = args.down.spec;
  const int64_t tokens = args.x.shape[0], slots = slots_of(args), groups = std::min(experts_of(args), slots);
  const int64_t longest = std::max(first.k, second.k), nvfp4 = info_of(first).has_group_scales();
  constexpr int64_t kAlignment = 128;
  const auto end = reinterpret_cast<intptr_t>(args.workspace.data) + bytes;
  Carver carver(args.workspace.data ? data_of<char>(args.workspace) + bytes + (-end & (kAlignment - 1)) : nullptr);
  auto of_tokens = [&](DType dtype, int64_t columns) {
    return Tensor::dense(carver.take<char>(nvfp4 * tokens * columns), dtype, args.out.device, {tokens, columns});
  };

  sums = carver.take<float>(slots * std::max(first.n, second.n));
  scratch = carver.take<char>(scratch_size(groups, longest, sms));
  token_codes = of_tokens(DType::uint8, first.k / 2);
  token_group_scales = of_tokens(DType::float8_e4m3, first.k / kNvfp4Group);
  tiles = carver.take<uint8_t>(nvfp4 * (slots + groups * swizzled_scales::kPanelRows) * longest / kNvfp4Group);
  scale_rows = carver.take<int32_t>(nvfp4 * slots);
  bytes += kAlignment + carver.bytes();

  for (ScaledRows* own : {&x, &rounded_hidden}) {
    // CUTLASS copies scales that lie row by row one at a time, so a group may begin anywhere.
    own->scales.strides[0] = own->scales.shape[1], own->scales.strides[1] = 1;
    if (nvfp4) own->values.dtype = DType::uint8, own->values.strides[0] = own->values.shape[1] /= 2;
  }
}

Groups GroupBuffers::groups(const MoeArgs& args, bool down, const ScaledRows& rows) const {
  const ExpertWeights& w = down ? args.down : args.gate_up;
  Groups all{.list = {lists[down].tiles, lists[down].count, std::min(experts_of(args), slots_of(args))},
             .first = {.x = {data_of<const char>(rows.values), nullptr, rows.values.strides[0], 0},
                       .weight = {data_of<const char>(w.weight), nullptr, w.weight.strides[1], 0},
                       .sums = sums},
             .codes_step = w.weight.strides[0],
             .n = static_cast<int>(w.spec.n),
             .k = static_cast<int>(w.spec.k),
             .tiled = info_of(w.spec).has_group_scales()};
  auto scale = [](Operand& operand, const void* scales, int64_t pitch) {
    operand.scales = static_cast<const float*>(scales), operand.scales_pitch = static_cast<int>(pitch);
  };
  if (all.tiled) {
    scale(all.first.x, tiles, swizzled_scales::words_of(w.spec));
    scale(all.first.weight, data_of<const float>(w.weight_scales) + swizzled_scales::offset(w.spec),
          swizzled_scales::words_of(w.spec));
  } else if (info_of(w.spec).block_scales) {
    if (rows.scales.shape[1] > 1) scale(all.first.x, rows.scales.data, rows.scales.strides[0]);
    scale(all.first.weight, w.weight_scales.data, w.weight_scales.strides[1]);
  }
  all.scales_step = all.first.weight.scales ? w.weight_scales.strides[0] : 0;
  return all;
}

}  // namespace wootz::blackwell
