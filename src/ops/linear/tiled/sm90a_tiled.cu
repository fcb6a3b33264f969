#include "ops/linear/kernels.h"
#include "ops/linear/tiled/kernel.cuh"

namespace wootz {
namespace {

int64_t row_bytes(const Tensor& matrix) { return matrix.shape[1] * size_of(matrix.dtype); }

TensorMap map_rows(const Tensor& matrix, int rows) {
  return {matrix.data, row_bytes(matrix), {{matrix.shape[0], row_pitch(matrix), rows}, {}, {}}};
}

/// A box is so many rows of a stage, by pairs.
TensorMap map_weights(const LinearArgs& args, int rows, int depth) {
  const WeightSpec& spec = args.spec;
  if (spec.format == WeightFormat::nvfp4) {
    constexpr int kLines = sizeof(nvfp4::Chunk) / kRowBytes;
    const int64_t lines = chunks_of(spec) * kLines;
    return {args.weight.data,
            kRowBytes,
            {{lines, kRowBytes, depth * kLines}, {strips_of(spec), lines * kRowBytes, rows / kStripRows}, {}},
            /*swizzle=*/false};
  }
  if (!spec.gated) return map_rows(args.weight, rows);
  const int64_t pitch = row_pitch(args.weight);
  return {args.weight.data, row_bytes(args.weight), {{2, spec.n / 2 * pitch, 2}, {spec.n / 2, pitch, rows / 2}, {}}};
}

}  // namespace

TiledParams::TiledParams(const LinearArgs& args, const TilePlan& plan, const TileShape& shape)
    : weights(map_weights(args, shape.rows() / (plan.sharing == Sharing::weights ? 2 : 1), shape.depth())),
      out(plan.persistent ? map_rows(args.out, shape.tokens()) : TensorMap{}),
      plan(plan),
      epilogue(args),
      scales(args),
      tokens(static_cast<int>(args.x.shape[0])),
      chunks(static_cast<int>(chunks_of(args.spec))),
      splits_reciprocal(ceil_div(1 << 16, plan.splits)),
      vectors(vector_output(args)) {
  // What a stage holds past the last token only reaches sums that are dropped.
  const int copied = plan.sharing == Sharing::x ? shape.tokens() : std::min(tokens, shape.tokens());
  x = map_rows(args.x, plan.sharing == Sharing::x ? copied / 2 : copied);
  stage_fill = shape.depth() * copied * kRowBytes + shape.weight_bytes();
}

void sm90a_linear(Context& context, const LinearArgs& args) {
  const TilePlan plan = plan_tiles(args, context.info(), context.settings().variant);
  if (args.spec.format == WeightFormat::nvfp4) return launch_tiled_nvfp4(context, args, plan);
  (is_fp8(args.spec) ? launch_tiled_fp8 : launch_tiled_16bit)(context, args, plan);
}

}  // namespace wootz
