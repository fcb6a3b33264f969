// Every activation and every quantiser. Bound by memory, or for few tokens by the launch, so a thread takes one vector
// and even one row spreads over SMs. Only a scale for a whole token makes a block take all of its row, twice over.

#include "core/divisor.h"
#include "device/launch.cuh"
#include "device/pdl.cuh"
#include "epilogue/activation.h"
#include "epilogue/row_writer.cuh"

namespace wootz {
namespace {

constexpr int kThreads = 256, kRowThreads = 1024;

struct Params {
  Recipe recipe;
  View<const char> x;
  Activation activation;
  float alpha, limit;
  Divisor row_blocks;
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

  const int64_t width = p.recipe.width;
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
__global__ void __launch_bounds__(kWrites == Writes::anything ? kRowThreads : kThreads)
    activation_kernel(const __grid_constant__ Params p) {
  const int64_t token = blockIdx.x / p.row_blocks, step = blockDim.x * Values::kCount;
  const int64_t first = blockIdx.x % p.row_blocks * step, own = threadIdx.x * Values::kCount;
  const auto* x = reinterpret_cast<const typename Values::Value*>(p.x.row(token));
  pin(x);
  pdl::release_and_wait();
  if (kWrites == Writes::anything && token >= p.recipe.tokens)
    return first == 0 ? write_padding(p.recipe, token) : void();

  RowWriter<Values, kWrites> writer(p.recipe, token);
  if (kWrites != Writes::anything) return writer.write(compute<Values>(p, x, first + own), first + own);
  const int64_t end = writer.measures() ? p.recipe.width : first + 1;
  Values values;
#pragma unroll 1
  for (int pass = writer.measures() ? 0 : 1; pass < 2; ++pass) {
    const bool kept = pass == 1 && writer.measures() && end <= step;
#pragma unroll 1
    for (int64_t column = first; column < end; column += step) {
      if (!kept) values = compute<Values>(p, x, column + own);
      pass == 0 ? writer.measure(values) : writer.write(values, column + own);
    }
    if (pass == 0) writer.settle();
  }
}

}  // namespace

void cuda_activate(Context& context, const ActivationArgs& args) {
  const Recipe recipe(args.out, args.quantizer, args.x.shape[0], result_width(args));
  auto run = [&]<class Values, Writes kWrites>() {
    const bool whole_rows = recipe.format == Quantization::fp8_token;
    const int64_t vectors = std::max<int64_t>(ceil_div(recipe.width, Values::kCount), 1);
    const int64_t threads = whole_rows ? std::min<int64_t>(round_up(vectors, kWarp), kRowThreads) : kThreads;
    const int64_t row_blocks = whole_rows ? 1 : ceil_div(vectors, threads);
    const Params params{recipe,
                        bytes_of(args.x),
                        args.activation,
                        static_cast<float>(args.alpha),
                        static_cast<float>(args.limit),
                        Divisor(row_blocks)};
    launch<activation_kernel<Values, kWrites>>(context, {.blocks = recipe.scale_rows * row_blocks, .threads = threads},
                                               params);
  };
  with_writer_type(context, recipe, run, args.x, args.out);
}

}  // namespace wootz
