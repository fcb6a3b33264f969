#include "device/launch.cuh"
#include "device/pdl.cuh"
#include "gemm/routing.h"
#include "ops/moe/round.cuh"

namespace wootz {
namespace {

constexpr int kWarps = 4;

__global__ void __launch_bounds__(kWarps* kWarp) round_kernel(const __grid_constant__ RoundParams p) {
  pdl::release_and_wait();
  round_span(p, blockIdx.x);
}

}  // namespace

RoundParams RoundParams::of(const MoeArgs& args, const Buffers& buffers, const ScaledRows& given, ScaledRows& to,
                            const Rounding& rounding, RowOrder order) {
  const bool batched = order == RowOrder::batched, grouped = batched || order == RowOrder::grouped;
  const ScaledRows from = batched ? ScaledRows{select(given.values, 0, 0), select(given.scales, 0, 0)} : given;
  if (!rounding.by_group && from.scales.shape[1] <= 1) to.scales.shape[1] = to.scales ? 1 : 0;
  if (order == RowOrder::tokens) {
    // Whoever gathers a token's scales then finds the next ones in L1.
    to.values.shape[0] = to.scales.shape[0] = from.values.shape[0];
    to.scales.strides[0] = to.scales.shape[1], to.scales.strides[1] = 1;
  }
  const int64_t rows = batched ? slots_of(args) : from.values.shape[0], bytes = row_bytes(from.values);
  const int64_t span_bytes = rounding.measures() ? bytes : kBatchBytes, spans = ceil_div(bytes, span_bytes);
  return {.from = bytes_of(from.values),
          .to = bytes_of(to.values),
          .given = TokenScales(from.scales),
          .scales = ScaleMatrix<float>(to.scales),
          .rounding = rounding,
          .places = order == RowOrder::scattered ? buffers.rows : nullptr,
          .sources = batched ? buffers.tokens : nullptr,
          .experts = grouped ? buffers.experts : nullptr,
          .count = grouped ? buffers.row_count : nullptr,
          .batch_bytes = given.values.strides[0] * size_of(given.values.dtype),
          .batch_scales = given.scales.strides[0],
          .rows = rows,
          .bytes = bytes,
          .span_bytes = span_bytes,
          .token_slots = Routing(args).token_slots,
          .scale_columns = static_cast<int>(to.scales.shape[1]),
          .spans = Divisor(spans),
          .dtype = from.values.dtype,
          .aligned = rows_aligned(kVectorBytes, given.values)};
}

ScaledRows round_rows(Context& context, const MoeArgs& args, const Buffers& buffers, const ScaledRows& from,
                      ScaledRows to, const Rounding& rounding, RowOrder order) {
  const auto params = RoundParams::of(args, buffers, from, to, rounding, order);
  launch<round_kernel>(context, {params.blocks(kWarps), kWarps * kWarp}, params);
  return to;
}

}  // namespace wootz
