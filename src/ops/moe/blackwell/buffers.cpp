#include "ops/moe/blackwell/buffers.h"

#include "core/carver.h"
#include "ops/linear/nvfp4_rows.h"
#include "ops/moe/routing.h"

namespace wootz::blackwell {

GroupBuffers::GroupBuffers(const MoeArgs& args, int64_t sms) : Buffers(args) {
  const WeightSpec &first = args.gate_up.spec, &second = args.down.spec;
  const int64_t tokens = args.x.shape[0], slots = slots_of(args), groups = std::min(experts_of(args), slots);
  const int64_t longest = std::max(first.k, second.k), nvfp4 = first.format == kNvfp4Rows;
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
  tiles = carver.take<uint8_t>(nvfp4 * (slots + groups * nvfp4::kTileRows) * longest / kNvfp4Group);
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
             .tiled = w.spec.format == kNvfp4Rows};
  auto scale = [](Operand& operand, const void* scales, int64_t pitch) {
    operand.scales = static_cast<const float*>(scales), operand.scales_pitch = static_cast<int>(pitch);
  };
  if (all.tiled) {
    scale(all.first.x, tiles, nvfp4::words_of(w.spec));
    scale(all.first.weight, data_of<const float>(w.weight_scales) + nvfp4::tiles_at(w.spec), nvfp4::words_of(w.spec));
  } else if (w.spec.format == WeightFormat::fp8_block) {
    if (rows.scales.shape[1] > 1) scale(all.first.x, rows.scales.data, rows.scales.strides[0]);
    scale(all.first.weight, w.weight_scales.data, w.weight_scales.strides[1]);
  }
  all.scales_step = all.first.weight.scales ? w.weight_scales.strides[0] : 0;
  return all;
}

}  // namespace wootz::blackwell
