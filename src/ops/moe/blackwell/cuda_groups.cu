#include "core/job.cuh"
#include "ops/linear/codes.h"
#include "ops/moe/blackwell/jobs.h"
#include "ops/moe/grouped/passes.h"

namespace wootz::blackwell {
namespace {

TokenCodes token_codes(Context& context, const MoeArgs& args, const GroupBuffers& b) {
  auto of = [&](const Tensor& codes, const Tensor& scales, bool swizzled, const Tensor& globals) {
    return TokenCodes{codes, ScaleMatrix<const E4M3>(scales, swizzled), TokenScales(globals), b.tokens};
  };
  if (has_codes(args)) return of(args.x, args.x_group_scales, args.x_swizzled, args.x_scales);
  const Tensor global = Tensor::dense(args.gate_up.input_scales.data, DType::float32, args.x.device, {1, 1});
  quantize(context,
           {.out = b.token_codes, .x = args.x, .quantizer = {Quantization::nvfp4, b.token_group_scales, global}});
  return of(b.token_codes, b.token_group_scales, false, global);
}

/// A projection's grouped rows, in its precision.
ScaledRows rows_for(Context& context, const MoeArgs& args, const GroupBuffers& b, bool down) {
  if (args.down.spec.format != kNvfp4Rows) {
    return down ? round_rows(context, args, b, {b.hidden}, b.rounded_hidden, Rounding::of_hidden(args),
                             RowOrder::grouped)
                : round_rows(context, args, b, {args.x, args.x_scales}, b.x, Rounding::of_x(args), RowOrder::scattered);
  }
  if (down) {
    const RoundedCodes source{b.hidden, b.hidden.dtype, Rounding::of_hidden(args), b.experts};
    launch_job(context, CodeJob(b, b.rounded_hidden, source));
    return b.rounded_hidden;
  }
  launch_job(context, PlaceJob(b));
  launch_job(context, CodeJob(b, b.x, token_codes(context, args, b)));
  return b.x;
}

}  // namespace

void run_groups(Context& context, const MoeArgs& args, GroupLauncher multiply) {
  const GroupBuffers buffers(args, context.info().sms);
  const TileRule whole{1, static_cast<int>(slots_of(args))};
  group_slots(context, args, buffers, {whole, whole});
  for (const bool down : {false, true}) {
    const ScaledRows x = rows_for(context, args, buffers, down);
    multiply(context, buffers.groups(args, down, x), buffers.scratch);
    launch_job(context, ScaleJob(args, buffers, down, x));
  }
  combine_results(context, args, buffers);
}

}  // namespace wootz::blackwell
