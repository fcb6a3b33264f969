// All that surrounds Blackwell's GEMMs, which themselves need the card.

#include <random>

#include "core/parallel.h"
#include "epilogue/quantizer.h"
#include "formats/formats.h"
#include "gemm/blackwell/gemm.h"
#include "ops/linear/kernels.h"
#include "support.h"

namespace wootz::test {
namespace {

using blackwell::Family, blackwell::Form;

/// A layer as the Python ops lay it out and kernels see it, without memory.
LinearArgs layer(WeightFormat format, int64_t tokens, int64_t n, int64_t k, bool gated = false) {
  Addresses tensor;
  const bool blocks = format == WeightFormat::fp8_block;
  LinearArgs args{.out = tensor(DType::bfloat16, {tokens, gated ? n / 2 : n}),
                  .x = tensor(DType::float8_e4m3, {tokens, k}),
                  .weight = tensor(DType::uint8, {n, k}),
                  .spec = {format, n, k, gated, Precision::fp8},
                  .activation = gated ? Activation::silu : Activation::none,
                  .weight_scales = blocks ? tensor(DType::float32, {ceil_div(n, 128), ceil_div(k, 128)})
                                          : tensor(DType::float32, {n}),
                  .x_scales = tensor(DType::float32, {tokens, blocks ? ceil_div(k, 128) : 1})};
  args.x_scales.strides[0] = 1, args.x_scales.strides[1] = round_up(tokens, 4);
  if (format != WeightFormat::nvfp4) return args;
  const int64_t groups = ceil_div(k, kNvfp4Group);
  args.spec.activations = Precision::nvfp4;
  args.weight = tensor(DType::uint8, {packed_size(args.spec)});
  args.x = tensor(DType::uint8, {tokens, groups * kNvfp4Group / 2});
  args.x_group_scales = tensor(DType::float8_e4m3, {round_up(tokens, 128), round_up(groups, 4)}), args.x_swizzled = 1;
  open_weight(args.weight, args.weight_scales, args.spec);
  return args;
}

LinearArgs with_workspace(LinearArgs args, const DeviceInfo& device, int64_t missing = 0) {
  if (const int64_t bytes = blackwell::sums_size(args, device))
    args.workspace = Tensor::dense(args.x.data, DType::uint8, Device::cpu(), {bytes - missing});
  return args;
}

TEST(Blackwell, KernelsAreChosenOnceTheyHavePassed) {
  if (!WOOTZ_WITH_SM90) GTEST_SKIP() << "this build has no code for Blackwell";
  for (DeviceInfo device : all_cards()) {
    if (device.arch < 100) continue;
    const bool sm100 = device.features & feature::tcgen05, built = is_built(sm100 ? Family::sm100 : Family::sm120);
    Record record;
    device.record = &record;
    auto chosen = [&](const LinearArgs& args, int64_t missing = 0) -> std::string {
      return linear_kernels().choose(with_workspace(args, device, missing), device).name;
    };
    for (const auto format : {WeightFormat::fp8, WeightFormat::fp8_block, WeightFormat::nvfp4}) {
      auto own = [&](const char* form) {
        if (!built) return concat("sm90_linear");
        return concat(sm100 ? "sm100" : "sm120", format == WeightFormat::nvfp4 ? "_nvfp4_" : "_fp8_",
                      format == WeightFormat::fp8_block ? "block_" : "", form, "_linear");
      };
      record.passed.clear();
      EXPECT_EQ(chosen(layer(format, 4096, 4096, 4096)), "sm90_linear");
      for (const KernelInfo& kernel : usable_kernels(device)) record.passed[kernel.name] = true;
      EXPECT_EQ(chosen(layer(format, 16, 4096, 4096)), "sm90_linear");
      EXPECT_EQ(chosen(layer(format, 17, 4096, 4096)), sm100 ? own("swapped") : "sm90_linear");
      EXPECT_EQ(chosen(layer(format, 129, 4096, 4096)), own("wide"));
      LinearArgs unswizzled = layer(format, 129, 4096, 4096);
      unswizzled.x_swizzled = 0;
      EXPECT_EQ(chosen(unswizzled), format == WeightFormat::nvfp4 ? "sm90_linear" : own("wide"));
      EXPECT_EQ(chosen(layer(format, 65, 4096, 4096, true)), own("sums"));
      EXPECT_EQ(chosen(layer(format, 65, 4096, 4096, true), 1), "sm90_linear");
      EXPECT_EQ(chosen(layer(format, 129, 4096, 4100)), "cuda_linear");
      device.batch_invariant = 1;
      EXPECT_EQ(chosen(layer(format, 129, 4096, 4096)), "cuda_linear");
      device.batch_invariant = 0;
    }
  }
}

TEST(Blackwell, TheWorkspaceIsBoundedAndServesFewerTokens) {
  for (const DeviceInfo& device : all_cards()) {
    int64_t before = 0;
    for (const int64_t tokens : {1, 64, 65, 1000, 1025, 8192, 1 << 20}) {
      const int64_t bytes = blackwell::sums_size(layer(WeightFormat::fp8, tokens, 28672, 4096, true), device);
      EXPECT_EQ(bytes > 0, device.arch >= 100 && tokens > 64);
      EXPECT_GE(bytes, std::exchange(before, bytes));
      EXPECT_LE(bytes, 128 << 20);
      EXPECT_EQ(blackwell::sums_size(layer(WeightFormat::fp8, tokens, 28672, 4096), device), 0);
    }
  }
}

/// Stands in for a kernel of `Form::sums`, with a scale for each row.
void add_up(Context&, const LinearArgs& args) {
  const View<const E4M3> x(args.x), weight(args.weight);
  for (int64_t token = 0; token < args.x.shape[0]; ++token) {
    for (int64_t row = 0; row < args.spec.n; ++row) {
      float& sum = View<float>(args.out).row(token)[row] = 0;
      for (int64_t i = 0; i < args.spec.k; ++i) sum += float(x.row(token)[i]) * float(weight.row(row)[i]);
    }
  }
}

TEST(Blackwell, SumsBecomeWhatTheCpuKernelGives) {
  // So wide that it takes two slices. Small integers and powers of two leave nothing to round before the epilogue.
  constexpr int64_t kTokens = 261, kN = 1 << 17, kK = 2;
  std::mt19937 random(0);
  auto some = [&]<class T>(int64_t count, T, bool powers = false) {
    std::vector<T> values(count);
    for (T& value : values) value = T(powers ? 1.0f / float(1 << random() % 4) : float(random() % 9) - 4);
    return values;
  };
  auto x = some(kTokens * kK, E4M3{}), weight = some(kN * kK, E4M3{});
  auto token_scales = some(kTokens, 0.0f, true), row_scales = some(kN, 0.0f, true);
  auto bias = some(kN, Float16{}), residual = some(kTokens * kN / 2, Float16{});
  std::vector<uint16_t> expected(residual.size());
  std::vector<float> sums(256 * kN);

  LinearArgs args = layer(WeightFormat::fp8, kTokens, kN, kK, true);
  args.activation = Activation::gelu;  // The others take exp2, whose last bit differs in vectors.
  args.x.data = x.data(), args.weight.data = weight.data();
  args.x_scales.data = token_scales.data(), args.weight_scales.data = row_scales.data();
  args.bias = on_cpu(bias, DType::float16, {kN}), args.residual = on_cpu(residual, DType::float16, {kTokens, kN / 2});
  args.out = on_cpu(expected, DType::float16, {kTokens, kN / 2});
  Context context;
  linear(context, args);

  args.out = args.residual, args.workspace = on_cpu(sums, DType::uint8, {4 * std::ssize(sums)});
  blackwell::through_sums(context, args, add_up, [](Context& own, const LinearArgs& slice, const Tensor& bare) {
    run_job(own, blackwell::FinishJob(slice, bare));
  });
  EXPECT_TRUE(std::ranges::equal(residual, expected, {}, &Float16::bits));
}

template <Family kFamily, class Format, Form kForm>
void inspect_gemm(const DeviceInfo& device) {
  int taken = 0;
  for (const int64_t tokens : {17, 66, 127, 128, 4099, 1 << 22}) {
    for (const int64_t n : {8, 100, 128, 2112, 7168}) {
      for (const int64_t k : {16, 96, 100, 128, 576, 7168}) {
        LinearArgs args = with_workspace(layer(kFormat<Format>, tokens, n, k, kForm == Form::sums), device);
        if (!blackwell::suits(kFamily, Format::kInfo, kForm, args)) continue;
        SCOPED_TRACE(concat(tokens, " x ", n, " x ", k, " in form ", static_cast<int>(kForm)));
        ++taken;
        if (kForm == Form::sums) args.out = Tensor::dense(args.out.data, DType::float32, Device::cpu(), {tokens, n});
        for (const int64_t part : {1, 2, 7}) {
          const int token = (tokens - 1) / part, row = (n - 1) / part, column = (k - 1) / part;
          const auto found = blackwell::Gemm<kFamily, Format, kForm>::inspect(args, {token, row, column});
          EXPECT_TRUE(found.implementable);
          EXPECT_LE(found.shared_memory, device.shared_memory);
          EXPECT_EQ(found.workspace, 0);
          EXPECT_EQ(found.tokens, tokens);
          const int byte = kFormat<Format> == WeightFormat::nvfp4 ? column / 2 : column, group = column / kNvfp4Group;
          EXPECT_EQ(found.x.code, View<uint8_t>(args.x).row(token) + byte);
          EXPECT_EQ(found.weight.code, View<uint8_t>(args.weight).row(row) + byte);
          EXPECT_EQ(found.out, data_of<uint8_t>(args.out) + (token * n + row) * size_of(args.out.dtype));
          if (kFormat<Format> == WeightFormat::fp8_block) {
            EXPECT_EQ(found.x.scale, BlockScales(args).x.at(token, column / 128));
            EXPECT_EQ(found.weight.scale, BlockScales(args).of_row(row) + column / 128);
          } else if (kFormat<Format> == WeightFormat::nvfp4) {
            EXPECT_EQ(found.x.scale, &ScaleMatrix<E4M3>(args.x_group_scales, true)(token, group));
            EXPECT_EQ(found.weight.scale,
                      Nvfp4Rows::Reader(args.weight, args.weight_scales, args.spec).scales +
                          swizzled_scales::byte_at(row, group, swizzled_scales::words_of(args.spec)));
          }
        }
      }
    }
  }
  EXPECT_GT(taken, 0);
}

template <Family kFamily, Form... kForms>
void inspect_gemms(const DeviceInfo& device) {
  if constexpr (is_built(kFamily)) {
    (inspect_gemm<kFamily, Fp8, kForms>(device), ...);
    (inspect_gemm<kFamily, Fp8Block, kForms>(device), ...);
    (inspect_gemm<kFamily, Nvfp4Rows, kForms>(device), ...);
  }
}

TEST(Blackwell, CutlassTakesWhatTheRowsAcceptAndFindsEachTerm) {
  if (!blackwell::kAnyIsBuilt) GTEST_SKIP() << "this build has no CUTLASS";
  inspect_gemms<Family::sm100, Form::wide, Form::swapped, Form::sums>(card(100, 148, 227, "sm_100f"));
  inspect_gemms<Family::sm120, Form::wide, Form::sums>(card(120, 170, 99, "sm_120f"));
}

}  // namespace
}  // namespace wootz::test
