// The CPU's vector kernels against scalar loops. Unlike the Python tests, these run on Arm and under the sanitizers.

#include <deque>
#include <random>

#include "support.h"

namespace wootz::test {
namespace {

/// By the features that it disables.
class Simd : public testing::TestWithParam<Features> {
 protected:
  template <class T, class Next>
  Tensor full(DType dtype, std::initializer_list<int64_t> shape, Next next) {
    Tensor made = Tensor::dense(nullptr, dtype, Device::cpu(), shape);
    made.data = memory_.emplace_back(made.elements() * sizeof(T)).data();
    std::generate_n(data_of<T>(made), made.elements(), [&] { return T(next()); });
    return made;
  }

  /// Between 1/8 and 1 in magnitude.
  template <class T = float>
  Tensor reals(std::initializer_list<int64_t> shape, DType dtype = DType::float32) {
    return full<T>(dtype, shape, [&] { return float(random_() % 896 + 128) / (random_() % 2 ? 1024.f : -1024.f); });
  }

  Tensor bytes(std::initializer_list<int64_t> shape, unsigned least, unsigned count) {
    return full<uint8_t>(DType::uint8, shape, [&] { return least + random_() % count; });
  }

  LinearArgs weight(WeightFormat format, int64_t n, int64_t k) {
    using enum WeightFormat;
    const WeightSpec spec{format, n, k, 0, Precision::unquantized, 128, 0, format == int4 ? 32 : 0, format == int4};
    if (format == fp8 || format == fp8_block) {
      const Tensor scales = format == fp8 ? reals({n}) : reals({ceil_div(n, 128), ceil_div(k, 128)});
      return {.weight = reals<E4M3>({n, k}, DType::float8_e4m3), .spec = spec, .weight_scales = scales};
    }
    PackArgs args{.out = bytes({packed_size(spec)}, 0, 1), .spec = spec, .codes = bytes({n, ceil_div(k, 2)}, 0, 256)};
    if (format == int4) args.scales = reals({n, ceil_div(k, 32)}), args.zeros = bytes({n, ceil_div(k, 32)}, 0, 16);
    if (format == mxfp4) args.scales = bytes({n, ceil_div(k, 32)}, 124, 6);
    if (format == nvfp4) {
      args.codes = bytes({n, round_up(k, 16) / 2}, 0, 256), args.row_scales = reals({n});
      args.scales = reals<E4M3>({n, ceil_div(k, 16)}, DType::float8_e4m3);
    }
    if (format == lossless) {
      args.codes = reals<BFloat16>({n, k}, DType::bfloat16);
      args.misfit = full<int32_t>(DType::int32, {1}, [] { return 0; });
    }
    pack(context_, args);
    return {.weight = args.out, .spec = spec};
  }

  std::mt19937 random_{1};
  std::deque<std::vector<char>> memory_;
  Context context_{Device::cpu(), nullptr, {.disabled = GetParam()}};
};

TEST_P(Simd, LinearMultipliesByWhatDequantizeGives) {
  using enum WeightFormat;
  const int64_t n = 38, k = 203;
  for (const WeightFormat format : {nvfp4, fp8, fp8_block, int4, mxfp4, lossless}) {
    LinearArgs args = weight(format, n, k);
    const Tensor values = reals({n, k});
    dequantize(context_, {values, args.weight, args.spec, args.weight_scales});
    for (const int64_t tokens : {1, 11}) {
      args.x = reals<BFloat16>({tokens, k}, DType::bfloat16), args.out = reals({tokens, n});
      linear(context_, args);
      for (int64_t i = 0; i < tokens * n; ++i) {
        double sum = 0, size = 0;
        for (int64_t c = 0; c < k; ++c) {
          const double term = double{float(View<BFloat16>(args.x).row(i / n)[c])} * View<float>(values).row(i % n)[c];
          sum += term, size += std::abs(term);
        }
        ASSERT_NEAR(data_of<float>(args.out)[i], sum, 1e-6 * size) << "format " << static_cast<int>(format);
      }
    }
  }
}

TEST_P(Simd, AttentionIsACausalSoftmax) {
  const int32_t queries = 9, keys = 70, dim = 21;
  std::vector<int32_t> lengths{keys}, starts{0, queries};
  const Tensor q = reals<Float16>({queries, 1, dim}, DType::float16), out = reals<Float16>({queries, 1, dim}, q.dtype);
  const Tensor k = reals<Float16>({1, keys, 1, dim}, q.dtype), v = reals<Float16>({1, keys, 1, dim}, q.dtype);
  attention(context_, {.out = out,
                       .q = q,
                       .k_cache = k,
                       .v_cache = v,
                       .kv_lens = on_cpu(lengths, DType::int32, {1}),
                       .q_starts = on_cpu(starts, DType::int32, {2}),
                       .scale = 1});
  auto at = [](const Tensor& of, int row, int column) {
    return double{float(data_of<Float16>(of)[row * dim + column])};
  };
  for (int query = 0; query < queries; ++query) {
    double total = 0, sums[dim] = {};
    for (int key = 0; key <= keys - queries + query; ++key) {
      double score = 0;
      for (int c = 0; c < dim; ++c) score += at(q, query, c) * at(k, key, c);
      total += std::exp(score);
      for (int c = 0; c < dim; ++c) sums[c] += std::exp(score) * at(v, key, c);
    }
    for (int c = 0; c < dim; ++c) ASSERT_NEAR(at(out, query, c), sums[c] / total, 0x1p-11);
  }
}

TEST_P(Simd, NormRoundsOnce) {
  const int64_t width = 37;
  const Tensor x = reals<Float16>({1, width}, DType::float16), out = reals<Float16>({1, width}, x.dtype);
  rms_norm(context_, {.out = out, .x = x, .eps = 0});
  double squares = 0;
  for (int64_t i = 0; i < width; ++i) squares += std::pow(double{float(data_of<Float16>(x)[i])}, 2);
  for (int64_t i = 0; i < width; ++i) {
    const double exact = float(data_of<Float16>(x)[i]) / std::sqrt(squares / width);
    ASSERT_NEAR(float(data_of<Float16>(out)[i]), exact, std::abs(exact) * 0x1.01p-11);
  }
}

INSTANTIATE_TEST_SUITE_P(EachInstructionSet, Simd,
                         testing::Values(Features{}, feature::avx512_bf16, feature::avx512, feature::avx2));

}  // namespace
}  // namespace wootz::test
