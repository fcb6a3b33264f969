// The CPU product widens a panel of weights to float32 in the cache, and multiplies it by a few tokens at a time.

#include <algorithm>
#include <vector>

#include "core/parallel.h"
#include "ops/linear/epilogue.h"
#include "ops/linear/kernels.h"
#include "ops/linear/packing.h"

namespace wootz {
namespace {

constexpr int kPanelPairs = 2, kPanelRows = 2 * kPanelPairs, kLanes = 8;
/// So many rows of x stay in the cache while the weights pass.
constexpr int64_t kBlockTokens = 96;

using Vector = float __attribute__((vector_size(kLanes * sizeof(float)), aligned(alignof(float)), may_alias));
using Panel = const float* [kPanelRows];

template <int kTokens>
void multiply(float (&sums)[kTokens][kPanelRows], const Panel& rows, const float* x, int64_t k) {
  Vector partial[kTokens][kPanelRows] = {};
  const int64_t whole = k / kLanes * kLanes;
  for (int64_t i = 0; i < whole; i += kLanes) {
    for (int r = 0; r < kPanelRows; ++r) {
      const Vector weights = *reinterpret_cast<const Vector*>(rows[r] + i);
      for (int t = 0; t < kTokens; ++t) partial[t][r] += weights * *reinterpret_cast<const Vector*>(x + t * k + i);
    }
  }
  for (int t = 0; t < kTokens; ++t) {
    for (int r = 0; r < kPanelRows; ++r) {
      const Vector v = partial[t][r];
      sums[t][r] = ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
      for (int64_t i = whole; i < k; ++i) sums[t][r] = std::fma(rows[r][i], x[t * k + i], sums[t][r]);
    }
  }
}

template <class T>
class Product {
 public:
  explicit Product(const LinearArgs& args)
      : args_(args),
        epilogue_(args),
        tokens_(args.x.shape[0]),
        k_(args.spec.k),
        pairs_(ceil_div(args.spec.n, 2)),
        x_(tokens_ * k_) {
    for (int64_t token = 0; token < tokens_; ++token) widen(x_.data() + token * k_, View<const T>(args.x).row(token));
  }

  int64_t panels() const { return ceil_div(pairs_, kPanelPairs); }

  void run(int64_t first_panel, int64_t end_panel) const {
    const int64_t pitch = round_up(k_, kChunkColumns);
    std::vector<float> scratch(kPanelRows * pitch);
    for (int64_t first = 0; first < tokens_; first += kBlockTokens) {
      const int64_t end = std::min(first + kBlockTokens, tokens_);
      for (int64_t pair = first_panel * kPanelPairs; pair < end_panel * kPanelPairs; pair += kPanelPairs) {
        Panel rows;
        for (int r = 0; r < kPanelRows; ++r) rows[r] = load_row(scratch.data() + r * pitch, pair + r / 2, r % 2);
        int64_t token = first;
        for (; token + 3 <= end; token += 3) finish<3>(rows, pair, token);
        for (; token < end; ++token) finish<1>(rows, pair, token);
      }
    }
  }

 private:
  bool quantized() const { return args_.spec.format == WeightFormat::nvfp4; }

  void widen(float* to, const T* from) const {
    for (int64_t i = 0; i < k_; ++i) to[i] = float(from[i]);
  }

  const float* load_row(float* scratch, int64_t pair, int side) const {
    const int64_t row = row_of(args_.spec, pair, side);
    if (row >= args_.spec.n) return scratch;
    if (quantized()) {
      const PackedRows weight(args_.weight, args_.spec);
      for (int64_t chunk = 0; chunk < weight.strip_chunks; ++chunk)
        weight.unpack(scratch + chunk * kChunkColumns, pair, side, chunk);
    } else if constexpr (std::is_same_v<T, float>) {
      return View<const T>(args_.weight).row(row);
    } else {
      widen(scratch, View<const T>(args_.weight).row(row));
    }
    return scratch;
  }

  template <int kTokens>
  void finish(const Panel& rows, int64_t first_pair, int64_t first_token) const {
    float sums[kTokens][kPanelRows];
    multiply(sums, rows, x_.data() + first_token * k_, k_);
    for (int64_t pair = first_pair; pair < std::min(first_pair + kPanelPairs, pairs_); ++pair) {
      const auto columns = epilogue_.columns_of(pair);
      auto scale = [&](int side) { return quantized() ? PackedRows(args_.weight, args_.spec).scale(pair, side) : 1; };
      for (int t = 0; t < kTokens; ++t) {
        const float* sum = sums[t] + 2 * (pair - first_pair);
        epilogue_.store(epilogue_.out.row(first_token + t), columns, sum[0] * scale(0), sum[1] * scale(1),
                        epilogue_.load_bias(pair), epilogue_.load_residual(first_token + t, columns));
      }
    }
  }

  const LinearArgs& args_;
  Epilogue<T> epilogue_;
  int64_t tokens_, k_, pairs_;
  std::vector<float> x_;
};

}  // namespace

void cpu_linear(Context& context, const LinearArgs& args) {
  with_float_type(args.x.dtype, [&]<class T>() {
    const Product<T> product(args);
    parallel_for(context, product.panels(), args.x.elements() * args.spec.n,
                 [&](int64_t begin, int64_t end) { product.run(begin, end); });
  });
}

void cpu_pack(Context& context, const PackArgs& args) { run_job(context, PackJob(args)); }

void cpu_dequantize(Context& context, const DequantizeArgs& args) { run_job(context, DequantizeJob(args)); }

}  // namespace wootz
