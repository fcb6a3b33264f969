// The CPU GEMM upcasts a panel of weights to float32 in the cache, and multiplies it by a few tokens at a time.

#include <algorithm>
#include <vector>

#include "core/parallel.h"
#include "epilogue/epilogue.h"
#include "formats/formats.h"
#include "gemm/kernels.h"
#include "gemm/problem.h"

namespace wootz {
namespace {

constexpr int kPanelPairs = 2, kPanelRows = 2 * kPanelPairs, kLanes = 8;
/// So many rows of x stay in the cache while the weights pass.
constexpr int64_t kBlockTokens = 96;

using Vector = float __attribute__((vector_size(kLanes * sizeof(float)), aligned(alignof(float)), may_alias));
using Panel = const float* [kPanelRows];

template <int kTokens>
void multiply(float (&acc)[kTokens][kPanelRows], const Panel& rows, const float* x, int64_t k) {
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
      acc[t][r] = ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
      for (int64_t i = whole; i < k; ++i) acc[t][r] = std::fma(rows[r][i], x[t * k + i], acc[t][r]);
    }
  }
}

/// T is the type of x.
template <class T>
class CpuGemm {
 public:
  explicit CpuGemm(const LinearArgs& args)
      : args_(args),
        epilogue_(args),
        by_pairs_(info_of(args.spec).tiled),
        tokens_(args.x.shape[0]),
        k_(args.spec.k),
        pairs_(ceil_div(args.spec.n, 2)),
        x_(tokens_ * k_) {
    const TokenScales scales = BlockScales(args).x;
    for (int64_t token = 0; token < tokens_; ++token) {
      float* row = upcast(x_.data() + token * k_, View<const T>(args.x).row(token));
      for (int64_t i = 0; scales && i < k_; ++i) row[i] *= *scales.at(token, i / kFp8BlockK);
    }
  }

  int64_t panels() const { return ceil_div(pairs_, kPanelPairs); }

  void run(int64_t first_panel, int64_t end_panel) const {
    const int64_t pitch = round_up(k_, kBlockK);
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
  template <class From>
  float* upcast(float* to, const From* from) const {
    for (int64_t i = 0; i < k_; ++i) to[i] = float(from[i]);
    return to;
  }

  const float* load_row(float* scratch, int64_t pair, int side) const {
    const int64_t row = row_of(args_.spec, pair, side);
    if (row >= args_.spec.n) return scratch;
    with_format(args_.spec, [&]<class Format>() {
      if constexpr (Format::kInfo.bits < 16) {
        typename Format::Reader(args_.weight, args_.weight_scales, args_.spec).read(scratch, pair, side, 0, k_);
      } else if constexpr (std::is_same_v<T, float>) {
        scratch = View<T>(args_.weight).row(row);
      } else {
        upcast(scratch, View<const T>(args_.weight).row(row));
      }
    });
    return scratch;
  }

  template <int kTokens>
  void finish(const Panel& rows, int64_t first_pair, int64_t first_token) const {
    float acc[kTokens][kPanelRows];
    multiply(acc, rows, x_.data() + first_token * k_, k_);
    for (int64_t pair = first_pair; pair < std::min(first_pair + kPanelPairs, pairs_); ++pair) {
      const auto columns = epilogue_.columns_of(pair);
      const auto row_scales = epilogue_.load_row_scales(pair, by_pairs_);
      for (int t = 0; t < kTokens; ++t) {
        auto scale = [&](int side) { return row_scales.side[side] * epilogue_.load_token_scale(first_token + t); };
        const float* sum = acc[t] + 2 * (pair - first_pair);
        epilogue_.store(epilogue_.out.row(first_token + t), columns, sum[0] * scale(0), sum[1] * scale(1),
                        epilogue_.load_bias(pair), epilogue_.load_residual(first_token + t, columns),
                        epilogue_.load_out_scale());
      }
    }
  }

  const LinearArgs& args_;
  Epilogue epilogue_;
  bool by_pairs_;
  int64_t tokens_, k_, pairs_;
  std::vector<float> x_;
};

}  // namespace

void cpu_linear(Context& context, const LinearArgs& args) {
  auto run = [&]<class T>() {
    const CpuGemm<T> gemm(args);
    parallel_for(context, gemm.panels(), args.x.elements() * args.spec.n,
                 [&](int64_t begin, int64_t end) { gemm.run(begin, end); });
  };
  args.x.dtype == DType::float8_e4m3 ? run.operator()<E4M3>() : with_float_type(args.x.dtype, run);
}

void cpu_linear_per_head(Context& context, const LinearArgs& args) {
  for (int64_t head = 0; head < args.x.shape[1]; ++head) cpu_linear(context, BatchedGemm{args}.at(head));
}

}  // namespace wootz
