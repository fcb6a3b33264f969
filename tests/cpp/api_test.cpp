// The public API on the CPU, as a program without torch uses it.

#include <cmath>

#include "support.h"

namespace wootz::test {
namespace {

using Floats = std::vector<float>;

TEST(Api, NamesTheOpTheArgumentWhatCameAndWhatWasExpected) {
  Context context;
  Floats x(8, 1), out(8, 7);
  auto error_with = [&](const Tensor& weight) {
    return error_of([&] { rms_norm(context, {.out = floats(out, {2, 4}), .x = floats(x, {2, 4}), .weight = weight}); });
  };
  EXPECT_EQ(error_with(floats(x, {5})), "rms_norm: weight has shape [5], expected [4]");
  EXPECT_EQ(error_with(on_cpu(x, DType::int32, {4})), "rms_norm: weight has dtype int32, expected float32");
  EXPECT_EQ(error_with(Tensor::dense(x.data(), DType::float32, Device::cuda(1), {4})),
            "rms_norm: weight is on cuda:1, expected cpu");
  EXPECT_EQ(error_of([&] { rms_norm(context, {.x = floats(x, {2, 4})}); }), "rms_norm: out is missing");
  EXPECT_EQ(out, Floats(8, 7));
}

TEST(Api, QuantisesPacksAndMultiplies) {
  constexpr int64_t kRows = 2050, kColumns = 1024;  // Enough for the kernels to start threads.
  Context context;
  Floats weight(kRows * kColumns), scale = {0.5}, row_scales(kRows, 0.5), x(kColumns, 1), out(kRows);
  for (int64_t i = 0; i < std::ssize(weight); ++i)
    weight[i] = (i % 2 ? 6.0f : -1.5f) * static_cast<float>(i / kColumns % 5);

  const WeightSpec spec{WeightFormat::nvfp4, kRows, kColumns};
  std::vector<uint8_t> code_bytes(weight.size() / 2), scale_bytes(weight.size() / 16), packed_bytes(packed_size(spec));
  const Tensor codes = on_cpu(code_bytes, DType::uint8, {kRows, kColumns / 2});
  const Tensor scales = on_cpu(scale_bytes, DType::float8_e4m3, {kRows, kColumns / 16});
  const Tensor packed = on_cpu(packed_bytes, DType::uint8, {packed_size(spec)});
  quantize(context, {.out = codes,
                     .x = floats(weight, {kRows, kColumns}),
                     .quantizer = {Quantization::nvfp4, scales, floats(scale, {1, 1})}});
  pack(context,
       {.out = packed, .spec = spec, .codes = codes, .scales = scales, .row_scales = floats(row_scales, {kRows})});
  linear(context, {.out = floats(out, {1, kRows}), .x = floats(x, {1, kColumns}), .weight = packed, .spec = spec});
  for (int64_t row = 0; row < kRows; ++row) ASSERT_EQ(out[row], 2304 * (row % 5)) << row;
}

TEST(Api, CachesAndAttends) {
  Context context;
  Floats q = {0, 0, 0, 0}, k = {1, 0, 1, 0}, v = {2, 4, 6, 0}, cos_sin = {1, 0, 0, 1}, k_cache(4), v_cache(4), out(4);
  std::vector<int32_t> counting = {0, 1}, starts = {0, 2}, length = {2};
  const Tensor positions = on_cpu(counting, DType::int32, {2}), queries = floats(q, {2, 1, 2});
  const Tensor keys = floats(k_cache, {1, 2, 1, 2}), values = floats(v_cache, {1, 2, 1, 2});
  rope(context, {.positions = positions,
                 .q = queries,
                 .k = floats(k, {2, 1, 2}),
                 .cos_sin = floats(cos_sin, {2, 2}),
                 .v = floats(v, {2, 1, 2}),
                 .k_cache = keys,
                 .v_cache = values,
                 .slots = positions});
  EXPECT_EQ(k_cache, (Floats{1, 0, 0, 1}));
  attention(context, {.out = floats(out, {2, 1, 2}),
                      .q = queries,
                      .k_cache = keys,
                      .v_cache = values,
                      .page_table = on_cpu(counting, DType::int32, {1, 1}),
                      .kv_lens = on_cpu(length, DType::int32, {1}),
                      .q_starts = on_cpu(starts, DType::int32, {2}),
                      .scale = 1});
  EXPECT_EQ(out, (Floats{2, 4, 4, 2}));
}

TEST(Api, SamplesGreedilyByDefault) {
  Context context;
  Floats logits = {0, 3, NAN, 3};
  std::vector<int64_t> token(1);
  sample(context, {.out = on_cpu(token, DType::int64, {1}), .logits = floats(logits, {1, 4})});
  EXPECT_EQ(token[0], 1);
}

TEST(Api, AnAbsentGpuIsAnError) { EXPECT_THROW(Context(Device::cuda(999)), Error); }

}  // namespace
}  // namespace wootz::test
