// Bound by memory, or for few tokens by latency. A block takes a row and keeps it in registers, so that all loads,
// the weight's too, are in flight at once. What of a very long row does not fit is read again.

#include "device/launch.cuh"
#include "device/pdl.cuh"
#include "epilogue/norm.h"
#include "epilogue/row_writer.cuh"
#include "ops/norm/kernels.h"

namespace wootz {
namespace {

constexpr int kMaxThreads = 512;

/// The vectors that a thread keeps.
template <class Values>
constexpr int kKept = 16 / Values::kCount;

template <class T>
struct Params {
  Recipe recipe;
  View<T> residual;
  View<const T> x;
  const T *weight, *x_weight, *residual_scale;
  float inverse_width, eps, offset;

  WOOTZ_DEVICE float factor(T stored) const { return weight ? float(stored) + offset : 1; }
};

/// Its own type gives it its own shared memory in `block_reduce`.
struct BranchSum : Sum {};

/// With kBranch, x has a norm of its own.
template <class Values, Writes kWrites, bool kBranch, class T = typename Values::Value>
__global__ void __launch_bounds__(kMaxThreads, kBranch ? 1 : 2) rms_norm_kernel(const __grid_constant__ Params<T> p) {
  constexpr int kCount = Values::kCount, kTurns = kKept<Values>;
  const T* x = p.x.row(blockIdx.x);
  T* residual = p.residual.row(blockIdx.x);
  const int64_t width = p.recipe.width;
  const int step = blockDim.x * kCount, own = threadIdx.x * kCount;
  auto load = [&](const T* row, int64_t column) { return Values::load(row, column + own, row ? width : 0); };
  auto for_the_rest = [&](auto visit) {
#pragma unroll 1
    for (int64_t column = kTurns * step; column < width; column += step) visit(column);
  };
  warm_parameters(p);
  pdl::release_and_wait();
  if (kWrites == Writes::anything && blockIdx.x >= p.recipe.tokens) return write_padding(p.recipe, blockIdx.x);

  RowWriter<Values, kWrites> writer(p.recipe, blockIdx.x);
  Squares squares;
  float x_scale = 1;
  const float residual_scale = kBranch && p.residual_scale ? float(*p.residual_scale) : 1;
  auto accumulate = [&](Values& values, const Values& earlier, const Values& x_weight, int64_t column) {
    for (int j = 0; kBranch && j < kCount; ++j)
      values[j] = T(float(values[j]) * x_scale * (float(x_weight[j]) + p.offset));
    if (residual) {
      for (int j = 0; j < kCount; ++j) values[j] = T(float(values[j]) + float(earlier[j]));
      for (int j = 0; kBranch && j < kCount; ++j) values[j] = T(float(values[j]) * residual_scale);
      values.store(residual, column + own, width);
    }
    squares.add<kCount>(values);
  };
  Values kept[kTurns], earlier[kTurns], weights[kTurns], x_weights[kTurns];
  for (int k = 0; k < kTurns; ++k)
    kept[k] = load(x, k * step), earlier[k] = load(residual, k * step), weights[k] = load(p.weight, k * step);
  if constexpr (kBranch) {
    Squares of_x;
    for (int k = 0; k < kTurns; ++k) x_weights[k] = load(p.x_weight, k * step);
    for (const Values& values : kept) of_x.add<kCount>(values);
    for_the_rest([&](int64_t column) { of_x.add<kCount>(load(x, column)); });
    x_scale = rsqrtf(block_reduce(of_x.sum(), BranchSum{}) * p.inverse_width + p.eps);
  }
  for (int k = 0; k < kTurns; ++k) accumulate(kept[k], earlier[k], x_weights[k], k * step);
  for_the_rest([&](int64_t column) {
    Values values = load(x, column);
    accumulate(values, load(residual, column), load(kBranch ? p.x_weight : nullptr, column), column);
  });

  const float scale = rsqrtf(block_reduce(squares.sum(), Sum{}) * p.inverse_width + p.eps);
  auto normalised = [&](Values values, const Values& weight) {
    for (int j = 0; j < kCount; ++j) values[j] = T(float(values[j]) * scale * p.factor(weight[j]));
    return values;
  };
  auto again = [&](int64_t column) {
    return normalised(load(residual ? residual : x, column), load(p.weight, column));
  };
  for (int k = 0; k < kTurns; ++k) kept[k] = normalised(kept[k], weights[k]);
  if (writer.measures()) {
    for (const Values& values : kept) writer.measure(values);
    for_the_rest([&](int64_t column) { writer.measure(again(column)); });
    writer.settle();
  }
#pragma unroll
  for (int k = 0; k < kTurns; ++k) writer.write(kept[k], k * step + own);
  for_the_rest([&](int64_t column) { writer.write(again(column), column + own); });
}

/// For `round_before_weight`. Unrounded sums would take twice the registers, so each pass reads the row from the cache.
template <class Values, Writes kWrites, class T = typename Values::Value>
__global__ void __launch_bounds__(kMaxThreads) rereading_norm_kernel(const __grid_constant__ Params<T> p) {
  constexpr int kCount = Values::kCount;
  T* residual = p.residual.row(blockIdx.x);
  const int64_t width = p.recipe.width;
  auto for_sums = [&](auto visit) {
#pragma unroll 1
    for (int64_t first = 0; first < width; first += blockDim.x * kCount) {
      const int64_t column = first + threadIdx.x * kCount;
      const Values x = Values::load(p.x.row(blockIdx.x), column, width);
      const Values earlier = Values::load(residual, column, residual ? width : 0);
      float sums[kCount];
      for (int j = 0; j < kCount; ++j) sums[j] = residual ? float(x[j]) + float(earlier[j]) : float(x[j]);
      visit(sums, column);
    }
  };
  pdl::release_and_wait();
  if (kWrites == Writes::anything && blockIdx.x >= p.recipe.tokens) return write_padding(p.recipe, blockIdx.x);

  RowWriter<Values, kWrites> writer(p.recipe, blockIdx.x);
  Squares squares;
  for_sums([&](const float* sums, int64_t) { squares.add<kCount>(sums); });
  const float scale = rsqrtf(__fmul_rn(block_reduce(squares.sum(), Sum{}), p.inverse_width) + p.eps);
  auto normalised = [&](const float* sums, int64_t column) {
    Values values = Values::load(p.weight, column, p.weight ? width : 0);
    for (int j = 0; j < kCount; ++j) values[j] = T(rounded<T>(sums[j] * scale) * p.factor(values[j]));
    return values;
  };
  if (writer.measures()) {
    for_sums([&](const float* sums, int64_t column) { writer.measure(normalised(sums, column)); });
    writer.settle();
  }
  for_sums([&](const float* sums, int64_t column) {
    writer.write(normalised(sums, column), column);
    Values values;
    for (int j = 0; j < kCount; ++j) values[j] = T(sums[j]);
    values.store(residual, column, residual ? width : 0);
  });
}

}  // namespace

void cuda_rms_norm(Context& context, const RmsNormArgs& args) {
  const Recipe recipe(args.out, args.quantizer, args.x.shape[0], args.x.shape[1]);
  // Where one warp's first vectors cover a row, the others would add nothing.
  const bool as_in_linear =
      context.info().batch_invariant && recipe.width > 8 * kWarp && recipe.width <= kMostNormalizedColumns;
  auto run = [&]<class Values, Writes kWrites>() {
    using T = typename Values::Value;
    const Params<T> params{recipe,
                           args.residual,
                           args.x,
                           data_of<const T>(args.weight),
                           data_of<const T>(args.x_weight),
                           data_of<const T>(args.residual_scale),
                           1.0f / recipe.width,
                           static_cast<float>(args.eps),
                           static_cast<float>(args.offset)};
    const int64_t threads = round_up(ceil_div(recipe.width, kKept<Values> * Values::kCount), kWarp);
    const Grid grid{.blocks = recipe.scale_rows,
                    .threads = as_in_linear ? kNormWarps * kWarp : clamp<int64_t>(threads, kWarp, kMaxThreads)};
    if constexpr (sizeof(T) < sizeof(float)) {
      if (args.round_before_weight) return launch<rereading_norm_kernel<Values, kWrites>>(context, grid, params);
    }
    args.x_weight ? launch<rms_norm_kernel<Values, kWrites, true>>(context, grid, params)
                  : launch<rms_norm_kernel<Values, kWrites, false>>(context, grid, params);
  };
  with_writer_type(context, recipe, run, args.x, args.out, args.residual, args.weight, args.x_weight);
}

}  // namespace wootz
