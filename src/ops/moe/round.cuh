// Brings rows into the precision and the order that a grouped GEMM reads. It is bound by memory, and a warp takes a
// span of a row.
#pragma once

#include "core/divisor.h"
#include "epilogue/rounding.cuh"
#include "formats/scales.h"
#include "ops/moe/grouped.h"

namespace wootz {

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

  static constexpr int kBatch = 4, kLineBytes = kWarp * kVectorBytes, kBatchBytes = kBatch * kLineBytes;

  /// It cuts `to` down to the parts that will be written.
  static RoundParams of(const MoeArgs& args, const Buffers& buffers, const ScaledRows& from, ScaledRows& to,
                        const Rounding& rounding, RowOrder order);

  int64_t blocks(int warps) const { return ceil_div(rows, warps) * spans.value(); }
};

/// By each warp of so many `blocks`.
WOOTZ_DEVICE void round_span(const RoundParams& p, int block) {
  constexpr int kBatch = RoundParams::kBatch, kLineBytes = RoundParams::kLineBytes, kBatchBytes = kBatch * kLineBytes;
  const int64_t row = int64_t{block / p.spans} * (blockDim.x / kWarp) + warp_index();
  if (row >= (p.count ? *p.count : p.rows)) return;
  const int64_t first = block % p.spans * p.span_bytes;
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

}  // namespace wootz
