#include "ops/moe/grouped.h"

#include "core/carver.h"
#include "formats/format.h"
#include "gemm/routing.h"

namespace wootz {

int64_t most_tiles(const MoeArgs& args, int tile_tokens) {
  const int64_t slots = slots_of(args), experts = std::min(experts_of(args), slots);
  return experts + (slots - experts) / tile_tokens;
}

Buffers::Buffers(const MoeArgs& args) {
  const int64_t slots = slots_of(args), hidden_size = args.down.spec.n, width = args.down.spec.k;
  const WeightSpec& spec = args.down.spec;
  const DType dtype = args.out.dtype, operand = spec.activations == Precision::fp8 ? DType::float8_e4m3 : dtype;
  Carver carver(args.workspace.data);
  auto matrix = [&](DType type, int64_t count, int64_t columns) {
    const int64_t pitch = round_up(columns * size_of(type), 16);
    Tensor tensor = Tensor::dense(carver.take<char>(count * pitch), type, args.out.device, {count, columns});
    tensor.strides[0] = pitch / size_of(type);
    return tensor;
  };
  auto scales_for = [&](const WeightSpec& of) {
    if (spec.activations == Precision::unquantized) return Tensor{};
    const int64_t groups = info_of(spec).block_scales ? k_blocks_of(of) : 1, pitch = round_up(slots, 4);
    Tensor scales = Tensor::dense(carver.take<float>(pitch * groups), DType::float32, args.out.device, {slots, groups});
    scales.strides[0] = 1, scales.strides[1] = pitch;
    return scales;
  };

  hidden = matrix(dtype, slots, width);
  results = matrix(dtype, slots, round_up(hidden_size, kWarpTileRows)), results.shape[1] = hidden_size;
  // x is done with before there are results.
  x = {results, scales_for(args.gate_up.spec)};
  x.values.dtype = operand, x.values.strides[0] = round_up(hidden_size, 16 / size_of(operand));
  rounded_hidden.scales = scales_for(spec);
  rounded_hidden.values = rounded_hidden.scales ? matrix(operand, slots, width) : hidden;

  for (int32_t** list : {&rows, &tokens, &experts}) *list = carver.take<int32_t>(slots);
  row_count = carver.take<int32_t>(1);
  tallies = carver.take<int32_t>(kMaxSorters * experts_of(args));
  for (TileList& list : lists) {
    list = {carver.take<TokenTile>(most_tiles(args, kFewTokens)), carver.take<int32_t>(1), carver.take<int32_t>(1)};
  }
  bytes = carver.bytes();
}

}  // namespace wootz
