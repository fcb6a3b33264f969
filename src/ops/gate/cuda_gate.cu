// Neighbouring lanes share a head's norm, if it is a power of two of vectors. Other heads are read again by each.

#include "epilogue/row_spread.cuh"
#include "ops/gate/kernels.h"

namespace wootz {
namespace {

constexpr int kCount = 8;

template <class Values, class T = typename Values::Value>
WOOTZ_DEVICE Values gate_vector(const Gating<T>& g, int64_t token, int column, int width) {
  const int left = width - column;
  Values values = Values::load(g.x.row(token), column, width);
  const Values gates = Values::load(g.gate_of(token, column), 0, left);
  const Values weights = Values::load(g.weight + column % g.dim, 0, g.weight ? left : 0);
  float squares = 0;
  for (int i = 0; i < kCount; ++i) squares += float(values[i]) * float(values[i]);
  for (int lanes = 1; lanes * kCount < g.dim.value(); lanes *= 2) squares += __shfl_xor_sync(~0U, squares, lanes);
  const float scale = left > 0 ? g.scale_of(squares) : 0;
  g.with_function([&](auto function) {
    for (int i = 0; i < kCount; ++i)
      values[i] = T(function(float(gates[i]), float(values[i]) * (g.weight ? scale * float(weights[i]) : 1)));
  });
  return values;
}

template <class Values, Writes kWrites, bool kByVectors, class T = typename Values::Value>
__global__ void __launch_bounds__(RowSpread::most_threads(kWrites))
    gate_kernel(const __grid_constant__ RowSpread rows, const __grid_constant__ Gating<T> g) {
  const int width = static_cast<int>(rows.recipe.width);
  rows.write<Values, kWrites>([&](int64_t at) {
    const int column = static_cast<int>(at);
    if constexpr (kByVectors) return gate_vector<Values>(g, rows.token(), column, width);
    Values values = {};
    g.compute(rows.token(), column, min(column + kCount, width), [&](int own, T result) {
      for (int i = 0; i < kCount; ++i) values[i] = own == column + i ? result : values[i];
    });
    return values;
  });
}

}  // namespace

void cuda_gate(Context& context, const GateArgs& args) {
  const RowSpread rows(Recipe(args.out, args.quantizer, args.x.shape[0], args.x.shape[1]), kCount);
  const auto dim = static_cast<uint64_t>(args.weight ? args.weight.shape[0] : kCount);
  const bool by_vectors =
      std::has_single_bit(dim) && dim >= kCount && dim <= kWarp * kCount &&
      vectors_fit(kCount, kVectorBytes, args.gates.shape[2], args.x, args.gates, args.weight, args.out);
  with_float_type(args.x.dtype, [&]<class T>() {
    with_writes(rows.recipe, [&]<Writes kWrites>() {
      const Gating<T> gating(args);
      by_vectors
          ? launch<gate_kernel<Vector<T, kCount, kVectorBytes>, kWrites, true>>(context, rows.grid(), rows, gating)
          : launch<gate_kernel<Vector<T, kCount, 0>, kWrites, false>>(context, rows.grid(), rows, gating);
    });
  });
}

}  // namespace wootz
