// Every activation and every quantiser.

#include "epilogue/activation.h"
#include "epilogue/row_spread.cuh"

namespace wootz {
namespace {

struct Params {
  RowSpread rows;
  View<const char> x;
  Activation activation;
  float alpha, limit;
};

/// silu_and_mul of 16-bit values, with a division that has no branch and so overlaps the others. It rounds to the same
/// bits as the exact one on every gate that it takes. False if there is a gate that it does not take.
template <class Values>
WOOTZ_DEVICE bool try_quick_silu(Values& gates, const Values& values) {
  using T = typename Values::Value;
  bool in_range = true;
  for (int i = 0; i < Values::kCount; ++i) in_range &= fabsf(float(gates[i])) < 80;
  if (!in_range) return false;
  auto quick = [](float x) {
    const float divisor = 1.0f + expf(-x);
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(divisor));
    const float rough = x * inverse;
    return copysignf(fmaf(fmaf(-divisor, rough, x), inverse, rough), x);
  };
  uint32_t pairs[Values::kCount / 2];
  for (int i = 0; i < Values::kCount; i += 2) {
    const auto activated = bit_cast<std::array<T, 2>>(make_pair<T>(quick(float(gates[i])), quick(float(gates[i + 1]))));
    pairs[i / 2] = make_pair<T>(float(activated[0]) * float(values[i]), float(activated[1]) * float(values[i + 1]));
  }
  gates = bit_cast<Values>(pairs);
  return true;
}

template <class Values>
WOOTZ_DEVICE Values compute(const Params& p, const typename Values::Value* x, int64_t column) {
  using T = typename Values::Value;
  constexpr int kCount = Values::kCount;

  const int64_t width = p.rows.recipe.width;
  // With no branch between them, both loads are under way together.
  const Inputs inputs = inputs_of(p.activation);
  const int scale = inputs == Inputs::neighbours ? 2 : 1;
  Values first = Values::load(x, scale * column, scale * width);
  Values second = Values::load(inputs == Inputs::halves ? x + width : x, scale * column + (scale - 1) * kCount,
                               inputs == Inputs::one ? 0 : scale * width);
  if (inputs == Inputs::neighbours) {
    const Values both[2] = {first, second};
    for (int i = 0; i < 2 * kCount; ++i) (i % 2 ? second : first)[i / 2] = both[i / kCount][i % kCount];
  }
  if constexpr (sizeof(T) == 2) {
    if (p.activation == Activation::silu && try_quick_silu(first, second)) return first;
  }
  with_activation<T>(p.activation, p.alpha, p.limit, [&](auto function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) first[i] = T(function(float(first[i]), float(second[i])));
  });
  return first;
}

template <class Values, Writes kWrites>
__global__ void __launch_bounds__(RowSpread::most_threads(kWrites))
    activation_kernel(const __grid_constant__ Params p) {
  const auto* x = reinterpret_cast<const typename Values::Value*>(p.x.row(p.rows.token()));
  pin(x);
  p.rows.write<Values, kWrites>([&](int64_t column) { return compute<Values>(p, x, column); });
}

}  // namespace

void cuda_activate(Context& context, const ActivationArgs& args) {
  const Recipe recipe(args.out, args.quantizer, args.x.shape[0], result_width(args));
  auto run = [&]<class Values, Writes kWrites>() {
    const Params params{RowSpread(recipe, Values::kCount), bytes_of(args.x), args.activation,
                        static_cast<float>(args.alpha), static_cast<float>(args.limit)};
    launch<activation_kernel<Values, kWrites>>(context, params.rows.grid(), params);
  };
  with_writer_type(context, recipe, run, args.x, args.out);
}

}  // namespace wootz
