// What a direct kernel is told.
#pragma once

#include "ops/linear/scales.h"
#include "ops/moe/direct/layout.h"
#include "ops/moe/kernels.h"
#include "ops/moe/rounding.h"
#include "ops/moe/routing.h"
#include "ops/moe/scales.h"

namespace wootz {

struct DirectParams {
  DirectLayout layout;
  Routing routing;

  WeightSpec spec;
  const char* weights;
  int64_t expert_pitch, row_pitch, row_bytes;
  int64_t pair_pitch, side_pitch;  ///< Where strips and chunks are all `whole`.
  StackScales scales;
  int chunks;
  Divisor strips;
  bool weights_aligned, whole;

  View<const char> x;  ///< A row for each token, or for the second projection, each slot.
  int64_t x_bytes;
  bool x_aligned;
  TokenScales x_scales;  ///< Those that the caller gave.
  Rounding rounding;

  Gate gate;
  View<uint16_t> out;
  View<const uint16_t> residual;
  DType dtype;

  DirectParams(const MoeArgs& args, Projection projection, const Tensor& hidden, const DeviceInfo& device)
      : DirectParams(args, DirectLayout(args, projection, device), projection == Projection::down, hidden) {}

 private:
  DirectParams(const MoeArgs& args, const DirectLayout& layout, bool down, const Tensor& hidden)
      : DirectParams(args, layout, down, down ? args.down : args.gate_up, down ? hidden : args.x,
                     down ? args.out : hidden) {}

  DirectParams(const MoeArgs& args, const DirectLayout& layout, bool down, const ExpertWeights& w, const Tensor& rows,
               const Tensor& results)
      : layout(layout),
        routing(args),
        spec(w.spec),
        weights(data_of<const char>(w.weight)),
        expert_pitch(bytes_of(w.weight).strides[0]),
        row_pitch(bytes_of(w.weight).strides[1]),
        row_bytes(spec.k * size_of(w.weight.dtype)),
        pair_pitch(row_of(spec, 1, 0) * row_pitch),
        side_pitch(row_of(spec, 0, 1) * row_pitch),
        scales(w.weight, w.weight_scales, spec),
        chunks(static_cast<int>(chunks_of(spec))),
        strips(std::max<int64_t>(strips_of(spec), 1)),
        weights_aligned(rows_aligned(16, w.weight)),
        whole(weights_aligned && spec.n % kStripRows == 0 && row_bytes % kRowBytes == 0),
        x(bytes_of(rows)),
        x_bytes(wootz::row_bytes(rows)),
        x_aligned(rows_aligned(16, rows)),
        x_scales(down ? Tensor{} : args.x_scales),
        rounding(down ? Rounding::of_hidden(args) : Rounding::of_x(args)),
        gate(gate_of(args)),
        out(results),
        residual(args.residual),
        dtype(args.out.dtype) {}
};

}  // namespace wootz
