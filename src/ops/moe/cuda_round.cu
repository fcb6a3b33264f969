// Brings rows into the precision and the order that a grouped GEMM reads. It is bound by memory, and a warp takes a
// span of a row.

#include "core/divisor.h"
#include "device/launch.cuh"
#include "device/pdl.cuh"
#include "epilogue/rounding.cuh"
#include "formats/scales.h"
#include "gemm/routing.h"
#include "ops/moe/grouped.h"

namespace wootz {
namespace {

constexpr int kWarps = 4, kBatch = 4, kLineBytes = kWarp * kVectorBytes, kBatchBytes = kBatch * kLineBytes;

struct RoundParams {
  View<const char> from;
  View<char> to;
  TokenScales given;
  ScaleMatrix<float> scales;
  Rounding rounding;
  const int32_t *places, *sources, *experts, *count;  ///< Each is null where the order does not need it.
  int64_t batch_bytes, batch_scales;
  int64_t rows, bytes, span_bytes;
  int token_slots, scale_columns;
  Divisor spans;
  DType dtype;
  bool aligned;
};

__global__ void __launch_bounds__(kWarps* kWarp) round_kernel(const __grid_constant__ RoundParams p) {
  // Rows in the tokens' order need nothing from the sort, which has waited for all else. One block keeps the chain.
  pdl::release();
  if (p.count || p.places || blockIdx.x == gridDim.x - 1) pdl::wait();
  const int64_t row = int64_t{blockIdx.x / p.spans} * kWarps + warp_index();
  if (row >= (p.count ? *p.count : p.rows)) return;
  const int64_t first = blockIdx.x % p.spans * p.span_bytes;
  const int64_t source = p.sources ? p.sources[row] : row, batch = p.sources ? p.experts[row] : 0;
  const char* const from = p.from.row(source) + batch * p.batch_bytes;
  auto for_each_place = [&](auto visit) {
    if (!p.places) return visit(row);
#pragma unroll 4
    for (int i = 0; i < p.token_slots; ++i) {
      if (const int place = p.places[row * p.token_slots + i]; place >= 0) visit(place);
    }
  };
  auto for_each_vector = [&](auto visit) {
#pragma unroll 1
    for (int64_t at = first; at < min(first + p.span_bytes, p.bytes); at += kBatchBytes) {
      const int64_t own = at + lane_index() * kVectorBytes;
      uint4 vectors[kBatch];
      for (int i = 0; i < kBatch; ++i) vectors[i] = load_vector(from, own + i * kLineBytes, p.bytes, p.aligned);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (at + i * kLineBytes < p.bytes) visit(vectors[i], own + i * kLineBytes);
      }
    }
  };

  const Rounding& rounding = p.rounding;
  float scale = rounding.fixed ? rounding.fixed_scale(p.experts ? p.experts[row] : 0) : 0;
  if (rounding.measures()) {
    for_each_vector([&](uint4 vector, int64_t) { scale = fmaxf(scale, RowVector(vector, p.dtype).largest()); });
    scale = rounding.measured_scale(warp_reduce(scale, Max{}));
  }
  for (int i = lane_index(); first == 0 && !rounding.by_group && i < p.scale_columns; i += kWarp) {
    const float own = p.given ? __ldcg(p.given.at(source, i) + batch * p.batch_scales) : scale;
    for_each_place([&](int64_t place) { p.scales(place, i) = own; });
  }

  for_each_vector([&](uint4 vector, int64_t byte) {
    if (rounding.precision == Precision::fp8) {
      const uint2 codes = RowVector(vector, p.dtype).to_fp8(rounding, scale);
      if (byte >= p.bytes) return;
      for_each_place([&](int64_t place) {
        *reinterpret_cast<uint2*>(p.to.row(place) + byte / 2) = codes;
        if (rounding.by_group && lane_index() % 16 == 0) p.scales(place, byte / (2 * kFp8BlockK)) = scale;
      });
    } else {
      if (rounding.rounds()) vector = RowVector(vector, p.dtype).to_nvfp4(scale).bits(p.dtype);
      if (byte >= p.bytes) return;
      for_each_place([&](int64_t place) { *reinterpret_cast<uint4*>(p.to.row(place) + byte) = vector; });
    }
  });
}

}  // namespace

ScaledRows round_rows(Context& context, const MoeArgs& args, const Buffers& buffers, const ScaledRows& given,
                      ScaledRows to, const Rounding& rounding, RowOrder order) {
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
  const RoundParams params{.from = bytes_of(from.values),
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
  launch<round_kernel>(context, {ceil_div(rows, kWarps) * spans, kWarps * kWarp}, params);
  return to;
}

}  // namespace wootz
