// All that surrounds Blackwell's grouped GEMMs, which themselves need the card.

#include <random>

#include "formats/formats.h"
#include "gemm/routing.h"
#include "ops/moe/blackwell.h"
#include "ops/moe/kernels.h"
#include "support.h"

#if WOOTZ_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace wootz::test {
namespace {

using blackwell::Family, blackwell::Form, blackwell::Group, blackwell::Groups;

constexpr WeightFormat kFormats[] = {WeightFormat::fp8, WeightFormat::fp8_block, WeightFormat::nvfp4};

struct Sizes {
  int64_t tokens, experts, hidden, width, top_k = 2;
};

/// Experts with activations in their own format. `make(dtype, shape)` gives each tensor.
template <class Make>
MoeArgs mixture(WeightFormat format, const Sizes& sizes, Make&& make) {
  const bool nvfp4 = format == WeightFormat::nvfp4;
  auto projection = [&](int64_t n, int64_t k, bool gated) {
    ExpertWeights w{.spec = {format, n, k, gated, nvfp4 ? Precision::nvfp4 : Precision::fp8, 128, 1}};
    if (nvfp4) {
      w.weight = make(DType::uint8, {sizes.experts, packed_size(w.spec)});
      w.input_scales = make(DType::float32, {sizes.experts});
    } else {
      w.weight = make(DType::float8_e4m3, {sizes.experts, n, k});
      w.weight_scales = format == WeightFormat::fp8
                            ? make(DType::float32, {sizes.experts, n})
                            : make(DType::float32, {sizes.experts, ceil_div(n, 128), ceil_div(k, 128)});
    }
    return w;
  };
  return {.out = make(DType::bfloat16, {sizes.tokens, sizes.hidden}),
          .x = make(DType::bfloat16, {sizes.tokens, sizes.hidden}),
          .weights = make(DType::float32, {sizes.tokens, sizes.top_k}),
          .ids = make(DType::int32, {sizes.tokens, sizes.top_k}),
          .gate_up = projection(2 * sizes.width, sizes.hidden, true),
          .down = projection(sizes.hidden, sizes.width, false)};
}

/// As kernels see them.
MoeArgs opened(MoeArgs args) {
  for (ExpertWeights* w : {&args.gate_up, &args.down}) open_weight(w->weight, w->weight_scales, w->spec);
  return args;
}

MoeArgs without_memory(WeightFormat format, const Sizes& sizes) { return opened(mixture(format, sizes, Addresses())); }

TEST(BlackwellGroups, AreChosenOnceTheyHavePassed) {
  if (!WOOTZ_WITH_SM90) GTEST_SKIP() << "this build has no code for Blackwell";
  for (DeviceInfo device : all_cards()) {
    if (device.arch < 100) continue;
    const bool sm100 = device.features & feature::tcgen05;
    Record record;
    device.record = &record;
    auto chosen = [&](const MoeArgs& args) -> std::string { return moe_kernels().choose(args, device).name; };
    for (const auto format : kFormats) {
      auto own = [&](const char* form) {
        if (!is_built(blackwell::family_of(device))) return concat("cuda_grouped_moe");
        const bool blocks = sm100 && format == WeightFormat::fp8_block;
        return concat(sm100 ? "sm100_" : "sm120_", format == WeightFormat::nvfp4 ? "nvfp4_" : "fp8_",
                      blocks ? "block_" : "", sm100 ? form : "wide", "_moe");
      };
      auto of = [&](int64_t tokens, int64_t hidden = 7168) {
        return without_memory(format, {tokens, 256, hidden, 256, 8});
      };
      record.passed.clear();
      EXPECT_EQ(chosen(of(4096)), "cuda_grouped_moe");
      for (const KernelInfo& kernel : usable_kernels(device)) record.passed[kernel.name] = true;
      EXPECT_EQ(chosen(of(16)), "cuda_direct_moe");
      EXPECT_EQ(chosen(of(1024)), own("swapped"));
      EXPECT_EQ(chosen(of(1025)), own("wide"));
      EXPECT_EQ(chosen(of(1025, 7172)), "cuda_grouped_moe");
      MoeArgs measured = of(1025);
      measured.down.input_scales = {};
      EXPECT_EQ(chosen(measured), format == WeightFormat::nvfp4 ? "cuda_grouped_moe" : own("wide"));
      device.batch_invariant = 1;
      EXPECT_EQ(chosen(of(1025)), "cuda_grouped_moe");
      device.batch_invariant = 0;
    }
  }
}

TEST(BlackwellGroups, TheWorkspaceServesFewerTokens) {
  for (const DeviceInfo& device : all_cards()) {
    for (const auto format : kFormats) {
      int64_t before = 0;
      for (const int64_t tokens : {1, 16, 65, 66, 1000, 8192}) {
        const int64_t bytes = blackwell::groups_size(without_memory(format, {tokens, 256, 7168, 256, 8}), device);
        EXPECT_EQ(bytes > 0, device.arch >= 100 && tokens > 16);
        EXPECT_GE(bytes, std::exchange(before, bytes));
      }
    }
  }
}

/// Where a term of a group's sum lies, worked out from the operands alone.
blackwell::Inspection::Operand term_of(const Groups& groups, const blackwell::Operand& operand, int row, int column,
                                       int rows_in_block) {
  const char* code = operand.codes + row * operand.pitch + column / (groups.tiled ? 2 : 1);
  if (!operand.scales) return {code, nullptr};
  if (!groups.tiled) return {code, operand.scales + row / rows_in_block * operand.scales_pitch + column / 128};
  const auto* tiles = reinterpret_cast<const E4M3*>(operand.scales);
  return {code, tiles + swizzled_scales::byte_at(row, column / kNvfp4Group, operand.scales_pitch)};
}

template <Family kFamily, class Format, Form kForm>
void inspect_groups(const Groups& groups, const DeviceInfo& device) {
  const int64_t size = blackwell::scratch_size(groups.list.most, groups.k, device.sms);
  std::vector<float> scratch(size / 4 + 1);
  for (const int index : {0, 1, 2, static_cast<int>(groups.list.most) - 1}) {
    const Group group = groups[index];
    const blackwell::Coordinates at{std::max(group.tokens - 1, 0), groups.n - 1 - index, (groups.k - 1) / (index + 1)};
    const auto found = blackwell::GroupedGemm<kFamily, Format, kForm>::inspect(
        groups, reinterpret_cast<char*>(scratch.data()), static_cast<int>(device.sms), index, at);
    EXPECT_TRUE(found.implementable);
    EXPECT_LE(found.shared_memory, device.shared_memory);
    EXPECT_LE(found.workspace, size);
    EXPECT_EQ(found.tokens, index < *groups.list.count ? groups.list.tiles[index].count : 0);
    EXPECT_EQ(found.out, group.sums + int64_t{at.token} * groups.n + at.row);
    for (const auto& [own, expected] : {std::pair(found.x, term_of(groups, group.x, at.token, at.column, 1)),
                                        {found.weight, term_of(groups, group.weight, at.row, at.column, 128)}}) {
      EXPECT_EQ(own.code, expected.code);
      if (expected.scale || kFormat<Format> == WeightFormat::fp8) {
        EXPECT_EQ(own.scale, expected.scale);
      } else {
        EXPECT_EQ(*static_cast<const float*>(own.scale), 1);
      }
    }
  }
}

template <Family kFamily, class Format, Form kForm>
void inspect_gemm(const DeviceInfo& device) {
  const TokenTile tiles[] = {{1, 0, 1}, {2, 1, 130}, {4, 131, 7}};
  const int count = std::size(tiles);
  int taken = 0;
  for (const auto format : kFormats) {
    for (const Sizes& sizes : {Sizes{80, 5, 384, 128}, {80, 5, 400, 64}, {80, 5, 192, 64}, {9000, 4096, 7168, 2048}}) {
      MoeArgs args = without_memory(format, sizes);
      if (!blackwell::suits(kFamily, Format::kInfo, kForm, args)) continue;
      SCOPED_TRACE(concat(sizes.hidden, " x ", sizes.width, " in format ", static_cast<int>(format)));
      ++taken;
      args.workspace = args.out;
      const blackwell::GroupBuffers buffers(args, device.sms);
      for (const bool down : {false, true}) {
        Groups groups = buffers.groups(args, down, down ? buffers.rounded_hidden : buffers.x);
        groups.list.tiles = tiles, groups.list.count = &count;
        inspect_groups<kFamily, Format, kForm>(groups, device);
      }
    }
  }
  EXPECT_GT(taken, 0);
}

template <Family kFamily, Form kForm, class... Own>
void inspect_gemms(const DeviceInfo& device) {
  if constexpr (is_built(kFamily)) (inspect_gemm<kFamily, Own, kForm>(device), ...);
}

TEST(BlackwellGroups, CutlassTakesTheDescriptorsAndFindsEachTerm) {
  if (!blackwell::kAnyIsBuilt) GTEST_SKIP() << "this build has no CUTLASS";
  inspect_gemms<Family::sm100, Form::wide, Fp8, Fp8Block, Nvfp4Rows>(card(100, 148, 227, "sm_100f"));
  inspect_gemms<Family::sm100, Form::swapped, Fp8, Fp8Block, Nvfp4Rows>(card(100, 148, 227, "sm_100f"));
  inspect_gemms<Family::sm120, Form::wide, Fp8Block, Nvfp4Rows>(card(120, 170, 99, "sm_120f"));
}

#if WOOTZ_WITH_CUDA

/// Tensors that both the host and the GPU reach. Small integers and powers of two leave a sum's order no say.
class RandomTensors {
 public:
  Tensor operator()(DType dtype, std::initializer_list<int64_t> shape) {
    Tensor tensor = Tensor::dense(nullptr, dtype, Device::cuda(0), shape);
    EXPECT_EQ(cudaMallocHost(&tensor.data, tensor.elements() * size_of(dtype)), cudaSuccess);
    owned_.emplace_back(tensor.data, cudaFreeHost);
    for (int64_t i = 0; i < tensor.elements(); ++i) {
      const uint32_t bits = random_();
      const float small = static_cast<float>(bits % 5) - 2;
      if (dtype == DType::bfloat16) data_of<BFloat16>(tensor)[i] = BFloat16(small);
      if (dtype == DType::float8_e4m3) data_of<E4M3>(tensor)[i] = E4M3(small);
      if (dtype == DType::float32) data_of<float>(tensor)[i] = 1 / static_cast<float>(8 << bits % 3);
      if (dtype == DType::uint8) data_of<uint8_t>(tensor)[i] = bits;
      if (dtype == DType::int32) data_of<int32_t>(tensor)[i] = std::min(static_cast<int>(bits % 8) - 1, 3);
    }
    return tensor;
  }

 private:
  std::mt19937 random_{0};
  std::vector<std::unique_ptr<void, cudaError_t (*)(void*)>> owned_;
};

/// Stands in for a `GroupedGemm`.
void add_up(Context&, const Groups& groups, char*) {
  ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  auto value = [&](const blackwell::Operand& operand, int row, int column, int rows_in_block) -> double {
    const auto [code, scale] = term_of(groups, operand, row, column, rows_in_block);
    if (!groups.tiled) return float(*static_cast<const E4M3*>(code)) * (scale ? *static_cast<const float*>(scale) : 1);
    const uint8_t half = *static_cast<const uint8_t*>(code) >> column % 2 * 4 & 15;
    return float(bit_cast<E2M1>(half)) * float(*static_cast<const E4M3*>(scale));
  };
  for (int index = 0; index < groups.list.most; ++index) {
    const Group group = groups[index];
    for (int at = 0; at < group.tokens * groups.n; ++at) {
      double sum = 0;
      for (int i = 0; i < groups.k; ++i)
        sum += value(group.x, at / groups.n, i, 1) * value(group.weight, at % groups.n, i, 128);
      group.sums[at] = static_cast<float>(sum);
    }
  }
}

void compare_with_the_portable_kernel(WeightFormat format, bool quantized) {
  SCOPED_TRACE(concat("format ", static_cast<int>(format), quantized ? ", with x quantised" : ""));
  // Expert 3 gets several tiles of scales, 4 gets nothing, and 5 is shared.
  constexpr Sizes kSizes{150, 6, 256, 128};
  Context context(Device::cuda(0), nullptr, {.kernel = "cuda_grouped_moe"});
  RandomTensors random;
  MoeArgs args = mixture(format, kSizes, random);
  args.shared = 1;
  for (const ExpertWeights* w : {&args.gate_up, &args.down}) {
    const int64_t n = w->spec.n, k = w->spec.k;
    for (int64_t expert = 0; format == WeightFormat::nvfp4 && expert < kSizes.experts; ++expert) {
      const Tensor scales = random(DType::float8_e4m3, {n, k / kNvfp4Group});
      for (int64_t i = 0; i < scales.elements(); ++i) data_of<uint8_t>(scales)[i] &= 0x7f;
      pack(context, {.out = select(w->weight, 0, expert),
                     .spec = w->spec,
                     .codes = random(DType::uint8, {n, k / 2}),
                     .scales = scales,
                     .row_scales = random(DType::float32, {n})});
    }
  }
  if (quantized && format == WeightFormat::nvfp4) {
    const Tensor x = std::exchange(args.x, random(DType::uint8, {kSizes.tokens, kSizes.hidden / 2}));
    args.x_scales = random(DType::float32, {1, 1}), args.x_swizzled = 1;
    args.x_group_scales = random(DType::float8_e4m3, {round_up(kSizes.tokens, 128), kSizes.hidden / kNvfp4Group});
    quantize(
        context,
        {.out = args.x, .x = x, .quantizer = {Quantization::nvfp4, args.x_group_scales, args.x_scales, 0, 0, 0, 1}});
  } else if (quantized) {
    args.x = random(DType::float8_e4m3, {kSizes.tokens, kSizes.hidden});
    args.x_scales = random(DType::float32, {kSizes.tokens, format == WeightFormat::fp8 ? 1 : kSizes.hidden / 128});
  }
  args.workspace = random(DType::uint8, {workspace_size(context, args)});
  moe(context, args);

  MoeArgs own = opened(args);
  own.out = random(DType::bfloat16, {kSizes.tokens, kSizes.hidden});
  own.workspace = random(DType::uint8, {blackwell::GroupBuffers(own, context.info().sms).bytes});
  blackwell::run_groups(context, own, add_up);
  ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  for (int64_t token = 0; token < kSizes.tokens; ++token) {
    const BFloat16 *expected = View<BFloat16>(args.out).row(token), *got = View<BFloat16>(own.out).row(token);
    float largest = 0, error = 0;
    for (int64_t i = 0; i < kSizes.hidden; ++i) {
      ASSERT_TRUE(std::isfinite(float(got[i])));
      largest = std::max(largest, std::abs(float(expected[i])));
      error = std::max(error, std::abs(float(got[i]) - float(expected[i])));
    }
    ASSERT_LT(error, largest / 128) << "one rounding, at token " << token;
  }
}

TEST(BlackwellGroups, ThePassesAroundTheProductsGiveThePortableKernelsResults) {
  if (int count = 0; cudaGetDeviceCount(&count) != cudaSuccess || count == 0) GTEST_SKIP() << "needs a GPU";
  for (const auto format : kFormats) {
    for (const bool quantized : {false, true}) compare_with_the_portable_kernel(format, quantized);
  }
}

#endif

}  // namespace
}  // namespace wootz::test
