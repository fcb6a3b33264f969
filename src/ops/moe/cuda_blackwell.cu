// The passes that only Blackwell's groups need. Each skips the rows that no slot has.

#include "device/launch.cuh"
#include "epilogue/rounding.h"
#include "formats/formats.h"
#include "formats/scales.h"
#include "gemm/operands.h"
#include "gemm/routing.h"
#include "ops/moe/blackwell.h"
#include "ops/moe/grouped.h"
#include "ops/moe/kernels.h"

namespace wootz::blackwell {

/// Items that are so many `parts` of each row.
struct RowItems {
  const int32_t* row_count;
  int64_t slots, parts;

  int64_t items() const { return slots * parts; }
};

/// Finds each row's place among NVFP4's scales.
struct PlaceJob : RowItems {
  TileList list;
  int32_t* scale_rows;

  explicit PlaceJob(const GroupBuffers& b)
      : RowItems{b.row_count, b.hidden.shape[0], 1}, list(b.lists[0]), scale_rows(b.scale_rows) {}

  WOOTZ_INLINE void operator()(int64_t row) const {
    if (row >= *row_count) return;
    int group = 0;
    for (int step = kMaxExperts / 2; step > 0; step /= 2) {
      if (group + step < *list.count && list.tiles[group + step].first <= row) group += step;
    }
    scale_rows[row] = static_cast<int32_t>(first_scale_row(list.tiles[group], group) + row - list.tiles[group].first);
  }
};

/// Writes grouped NVFP4 rows. An item is 16 values, which `source(row, group)` gives as a `Coded`.
template <class Source>
struct CodeJob : RowItems {
  Source source;
  View<uint8_t> codes;
  float* scales;
  uint8_t* tiles;
  const int32_t* scale_rows;

  CodeJob(const GroupBuffers& b, const ScaledRows& to, const Source& source)
      : RowItems{b.row_count, to.values.shape[0], 2 * to.values.shape[1] / kNvfp4Group},
        source(source),
        codes(to.values),
        scales(data_of<float>(to.scales)),
        tiles(b.tiles),
        scale_rows(b.scale_rows) {}

  WOOTZ_INLINE void operator()(int64_t item) const {
    const int64_t row = item / parts, group = item % parts;
    if (row >= *row_count) return;
    const auto [own, scale, global] = source(row, group);
    reinterpret_cast<uint64_t*>(codes.row(row))[group] = own;
    tiles[swizzled_scales::byte_at(scale_rows[row], group, parts / 4)] = scale.bits;
    if (group == 0) scales[row] = global;
  }
};

struct Coded {
  uint64_t codes;
  E4M3 scale;
  float global;
};

/// A row has the codes of its token.
struct TokenCodes {
  View<const uint8_t> codes;
  ScaleMatrix<const E4M3> scales;
  TokenScales globals;
  const int32_t* tokens;

  WOOTZ_INLINE Coded operator()(int64_t row, int64_t group) const {
    const int token = tokens[row];
    return {reinterpret_cast<const uint64_t*>(codes.row(token))[group], scales(token, group), *globals.at(token, 0)};
  }
};

/// A row is rounded for its expert.
struct RoundedCodes {
  struct alignas(16) Bits {
    uint16_t of[kNvfp4Group];
  };

  View<const uint16_t> values;
  DType dtype;
  Rounding rounding;
  const int32_t* experts;

  WOOTZ_INLINE Coded operator()(int64_t row, int64_t group) const {
    const Bits bits = reinterpret_cast<const Bits*>(values.row(row))[group];
    float own[kNvfp4Group];
    for (int i = 0; i < kNvfp4Group; ++i)
      own[i] = dtype == DType::float16 ? float(bit_cast<Float16>(bits.of[i])) : float(bit_cast<BFloat16>(bits.of[i]));
    uint32_t largest = 0;
    for (int i = 0; i < kNvfp4Group; ++i) largest = std::max(largest, magnitude_bits(own[i]));
    const float global = rounding.fixed_scale(experts[row]);
    Coded coded{0, Recipe::nvfp4_scale(bit_cast<float>(largest), global), global};
    for (int i = 0; i < kNvfp4Group; i += 2)
      coded.codes |= uint64_t{Recipe::nvfp4_codes(own[i], own[i + 1], float(coded.scale) * global)} << 4 * i;
    return coded;
  }
};

/// From bare sums to a projection's results. An item is four of those.
struct ScaleJob : RowItems {
  template <class T>
  struct alignas(4 * sizeof(T)) Four {
    T of[4];
  };

  const float* sums;
  Epilogue e;
  View<const float> weight_scales;
  const int32_t* experts;

  ScaleJob(const MoeArgs& args, const GroupBuffers& b, bool down, const ScaledRows& x)
      : RowItems{b.row_count, slots_of(args), (down ? b.results : b.hidden).shape[1] / 4},
        sums(b.sums),
        e({.out = down ? b.results : b.hidden, .spec = (down ? args.down : args.gate_up).spec, .x_scales = x.scales},
          down ? Gate{} : gate_of(args)),
        weight_scales(info_of(args.down.spec).block_scales ? Tensor{}
                                                           : (down ? args.down : args.gate_up).weight_scales),
        experts(b.experts) {}

  WOOTZ_INLINE void operator()(int64_t item) const {
    const int64_t row = item / parts, column = item % parts * 4;
    if (row >= *row_count) return;
    const float own = e.load_token_scale(row);
    auto scaled = [&](int64_t first) {
      auto four = *reinterpret_cast<const Four<float>*>(sums + row * e.spec.n + first);
      for (int i = 0; i < 4; ++i) four.of[i] *= weight_scales ? weight_scales.row(experts[row])[first + i] * own : own;
      return four;
    };
    auto values = scaled(column);
    if (e.activates()) {
      const auto others = scaled(column + e.spec.n / 2);
      for (int i = 0; i < 4; ++i) values.of[i] = e.gate(values.of[i], others.of[i]);
    }
    Four<uint16_t> bits;
    for (int i = 0; i < 4; ++i) bits.of[i] = e.round(values.of[i]);
    e.out_row<Four<uint16_t>>(row)[column / 4] = bits;
  }
};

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
  if (!info_of(args.down.spec).has_group_scales()) {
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
