// The choice of kernels and tiles, for cards that need not be present.

#include "core/table.h"
#include "gemm/decode_moe/config.h"
#include "gemm/operands.h"
#include "gemm/problem.h"
#include "gemm/sm90/config.h"
#include "gemm/small_m/config.h"
#include "ops/linear/kernels.h"
#include "support.h"

namespace wootz::test {
namespace {

constexpr Features kAmpere = feature::cuda;
constexpr Features kLater = kAmpere | feature::fp8_mma | feature::pdl | feature::clusters | feature::bulk_copy;

TEST(Features, AreThoseOfTheCodeThatTheDriverLoads) {
  constexpr const char* kDefault = "compute_80 sm_80 sm_90a";
  EXPECT_EQ(features_of(89, kDefault), kAmpere);
  EXPECT_EQ(features_of(90, kDefault), kLater | feature::wgmma);
  EXPECT_EQ(features_of(120, kDefault), kAmpere) << "sm_80's PTX has no dependency wait";
  EXPECT_EQ(features_of(120, "compute_80 compute_90 sm_90a"), kLater);
  EXPECT_EQ(features_of(121, "sm_120f"), kLater | feature::wide_access | feature::block_scaled_mma);
  for (const auto& [arch, targets] :
       {std::pair(103, "sm_100f sm_101f"), {101, "sm_101a"}, {110, "compute_100 sm_110f"}})
    EXPECT_EQ(features_of(arch, targets), kLater | feature::wide_access | feature::tcgen05);
  for (const int arch : {103, 110, 120, 130})
    EXPECT_EQ(features_of(arch, "compute_100 sm_100a"), kLater | feature::wide_access) << "PTX has neither family's";
  EXPECT_EQ(features_of(89, "sm_80 sm_89"), kAmpere | feature::fp8_mma);
}

TEST(Features, AreNoneWithoutCode) {
  EXPECT_EQ(features_of(75, "compute_80 sm_80"), 0);
  EXPECT_EQ(features_of(87, "sm_80"), 0);
  EXPECT_EQ(features_of(89, "sm_87"), 0);
  EXPECT_EQ(features_of(103, "sm_101f"), 0);
  EXPECT_EQ(features_of(110, "sm_100f sm_120f"), 0);
  EXPECT_EQ(features_of(121, "sm_120a"), 0);
  EXPECT_TRUE(usable_kernels(card(121, 48, 99, "sm_120a")).empty());
}

void nothing(Context&, const int&) {}

const Table<int> kTable("test", {{"unbuilt", feature::cuda, nullptr},
                                 {"tuned", feature::wgmma, nothing, [](const int& n) { return n % 2 == 0; },
                                  "even numbers", kVaries},
                                 {"portable", feature::cuda, nothing}});

TEST(Table, TakesTheFirstRowThatFits) {
  const DeviceInfo hopper = card(90, 132, 227, "sm_90a"), later = card(120, 170, 99, "sm_120f");
  EXPECT_STREQ(kTable.choose(2, hopper).name, "tuned");
  EXPECT_STREQ(kTable.choose(3, hopper).name, "portable");
  EXPECT_STREQ(kTable.choose(2, later).name, "portable");
  EXPECT_STREQ(kTable.choose(2, hopper, "portable").name, "portable");
  EXPECT_EQ(error_of([&] { kTable.choose(3, hopper, "tuned"); }),
            "test: the kernel tuned was forced, but it takes only even numbers");
  EXPECT_EQ(error_of([&] { kTable.choose(2, later, "tuned"); }),
            "test: the kernel tuned was forced, but this device lacks wgmma");
}

TEST(Table, PassesRowsThatVaryWithTheBatch) {
  DeviceInfo hopper = card(90, 132, 227, "sm_90a");
  hopper.batch_invariant = 1;
  EXPECT_STREQ(kTable.choose(2, hopper).name, "portable");
  EXPECT_EQ(error_of([&] { kTable.choose(2, hopper, "tuned"); }),
            "test: the kernel tuned was forced, but it is not batch-invariant");
}

TEST(Table, SaysWhyACardHasNoKernel) {
  EXPECT_EQ(error_of([] { kTable.choose(2, card(75, 40, 64, "sm_80")); }),
            "test: this GPU is sm_75, and Wootz needs sm_80 or later");
  EXPECT_TRUE(error_of([] { kTable.choose(2, card(110, 20, 227, "sm_90a")); }).ends_with("TORCH_CUDA_ARCH_LIST=11.0"));
}

/// Each as it is, and batch-invariant.
std::vector<DeviceInfo> both_ways(std::vector<DeviceInfo> devices) {
  for (size_t i = 0, count = devices.size(); i < count; ++i)
    devices.emplace_back(DeviceInfo(devices[i])).batch_invariant = 1;
  return devices;
}

void check_tiling(const WeightSpec& spec, const DeviceInfo& device) {
  SCOPED_TRACE(concat("sm_", device.arch, ", ", spec.n, " x ", spec.k));
  const SmallMConfig one = choose_small_m_config(spec, 1, device);
  for (const int64_t tokens : {1, 8, 9, 16, 17, 32, 33, 64, 65, 4096}) {
    const SmallMConfig config = choose_small_m_config(spec, tokens, device);
    EXPECT_LE(config.shared_memory, device.shared_memory);
    for (const Neighbours neighbours : {Neighbours{.adds = true}, {.follows_norm = true}}) {
      const SmallMConfig in_layer = choose_small_m_config(spec, tokens, device, neighbours);
      EXPECT_LE(in_layer.shared_memory, device.shared_memory);
      EXPECT_EQ(std::pair(in_layer.k_warps, in_layer.cluster), std::pair(config.k_warps, config.cluster));
    }
    EXPECT_GE(config.pipeline.stages, 2);
    EXPECT_LE(config.row_warps * config.k_warps, kMaxConsumers);
    EXPECT_GE(config.groups * config.row_warps, warp_tiles_of(spec));
    if (tokens > kFewTokens && !device.batch_invariant) continue;
    EXPECT_EQ(std::pair(config.k_warps, config.cluster), std::pair(one.k_warps, one.cluster)) << "the order of sums";
  }
  if (!(device.features & feature::bulk_copy) || device.batch_invariant) return;
  if (!can_normalize(spec, kMostNormalized) || spec.activations != Precision::unquantized) return;
  const SmallMConfig normalizing =
      choose_small_m_config(spec, kMostNormalized, device, {.follows_norm = true, .normalizes = true});
  EXPECT_LE(normalizing.shared_memory, device.shared_memory);
  EXPECT_GE(normalizing.pipeline.stages, 2);
}

TEST(PipelineLayout, AnSmAdmitsNoMoreBlocksThanMeant) {
  for (const DeviceInfo& device : all_cards()) {
    for (int blocks = 1; blocks <= 8; ++blocks) {
      EXPECT_EQ((device.shared_memory + kKiB) / round_up(shared_memory_to_admit(blocks, device) + kKiB, 128), blocks);
    }
  }
}

constexpr WeightFormat kFormats[] = {WeightFormat::dense,     WeightFormat::nvfp4, WeightFormat::fp8,
                                     WeightFormat::fp8_block, WeightFormat::int4,  WeightFormat::mxfp4,
                                     WeightFormat::lossless};

TEST(SmallMConfig, FitsEveryCard) {
  for (const DeviceInfo& device : both_ways(all_cards())) {
    for (const auto format : kFormats) {
      for (const int64_t n : {1, 256, 2112, 5120, 6144, 10240, 19456, 28672, 34816, 43008, 151936}) {
        for (const int64_t k : {0, 80, 576, 4096, 8192, 28672}) {
          check_tiling({format, n, k}, device);
          if (format == WeightFormat::fp8 || format == WeightFormat::fp8_block)
            check_tiling({format, n, k, 0, Precision::fp8}, device);
          if (format == WeightFormat::nvfp4) check_tiling({format, n, k, 0, Precision::nvfp4}, device);
        }
      }
    }
  }
}

LinearArgs mainloop(const WeightSpec& spec, int64_t tokens) {
  auto shaped = [&](int64_t width) { return Tensor::dense(nullptr, DType::bfloat16, {}, {tokens, width}); };
  return {.out = shaped(spec.n), .x = shaped(spec.k), .spec = spec};
}

int64_t rows_of(const Sm90Config& config, const WeightSpec& spec) {
  const int64_t tile = shape_of(info_of(spec), config.shape).rows() * (config.multicast == Multicast::x ? 2 : 1);
  return config.row_tiles * tile;
}

void check_plans(const WeightSpec& spec, const DeviceInfo& device) {
  SCOPED_TRACE(concat(spec.n, " x ", spec.k, " in format ", static_cast<int>(spec.format)));
  for (const int64_t tokens : {1, 7, 16, 17, 33, 64, 65, 257, 4096, 100'000}) {
    const auto [config, tail] = plan_sm90_gemm(mainloop(spec, tokens), device);
    const TileShape shape = shape_of(info_of(spec), config.shape);
    EXPECT_LE(config.shared_memory, device.shared_memory);
    LinearArgs adding = mainloop(spec, tokens);
    adding.residual = adding.out;
    EXPECT_LE(plan_sm90_gemm(adding, device).main.shared_memory, device.shared_memory);
    EXPECT_GE(int64_t{config.token_tiles} * config.tokens * (config.multicast == Multicast::weights ? 2 : 1), tokens);
    EXPECT_GE(rows_of(config, spec) + (tail ? rows_of(*tail, spec) : 0), spec.n);
    EXPECT_TRUE(!tail || 2 * tail->first_pair == rows_of(config, spec)) << "the tail begins where the rest ends";
    EXPECT_EQ(config.pipeline.stages % shape.slices, 0);
    EXPECT_GE(config.pipeline.stages, 2 * shape.slices) << "or a warpgroup would wait for the stage that it holds";
    if (tokens > kFewTokens && !device.batch_invariant) continue;
    const Sm90Config one = plan_sm90_gemm(mainloop(spec, 1), device).main;
    EXPECT_EQ(config.splits, one.splits) << "the order of sums";
    EXPECT_EQ(shape.slices, device.batch_invariant ? 1 : shape_of(info_of(spec), one.shape).slices);
  }
}

void check_shared_order(const WeightSpec& spec, const DeviceInfo& device) {
  SCOPED_TRACE(concat(spec.n, " x ", spec.k, " in format ", static_cast<int>(spec.format)));
  for (const int64_t tokens : {1, 2, 8, 9, 16}) {
    const bool normalizes = can_normalize(spec, tokens);
    for (const Neighbours neighbours : {Neighbours{}, {true, normalizes}, {.adds = true}}) {
      const SmallMConfig config = choose_invariant_small_m_config(spec, tokens, device, neighbours);
      EXPECT_EQ(config.cluster * config.k_warps, plan_sm90_gemm(mainloop(spec, 4096), device).main.splits);
      EXPECT_LE(config.shared_memory, device.shared_memory);
      EXPECT_GE(config.pipeline.stages, 2);
      EXPECT_LE(config.row_warps * config.k_warps, kMaxConsumers);
      EXPECT_TRUE(config.k_warps == 1 || k_blocks_of(spec) % (int64_t{config.cluster} * config.depth) == 0);
    }
  }
}

TEST(SmallMConfig, ManyRowsOfNvfp4KeepTwelveWarpsOfEachSmAtWork) {
  const DeviceInfo device = card(90, 132, 227, "sm_90a");
  for (const int64_t n : {10240, 16384, 19456, 28672, 34816, 43008, 51200}) {
    const SmallMConfig config = choose_small_m_config({WeightFormat::nvfp4, n, 5120}, kFewTokens, device);
    EXPECT_EQ(config.groups * config.cluster % (2 * device.sms), 0) << n;
    EXPECT_GE(2 * n / kWarpTileRows * config.k_warps / config.groups, 12) << n;
  }
}

TEST(FixedOrder, BothKernelsCutKAlike) {
  for (DeviceInfo device : {card(90, 132, 227, "sm_90a"), card(90, 114, 99, "sm_90a"), card(90, 3, 227, "sm_90a")}) {
    device.batch_invariant = 1;
    for (const auto format : {WeightFormat::dense, WeightFormat::nvfp4}) {
      for (const int64_t n : {2, 256, 2112, 4096, 6144, 28672}) {
        for (const int64_t k : {64, 576, 2560, 4096, 8192, 11008, 28672}) {
          if (is_small_m_when_invariant({format, n, k})) check_shared_order({format, n, k}, device);
        }
      }
    }
  }
}

TEST(Sm90Config, FewRowsOfNvfp4FillTheCardInPairs) {
  const DeviceInfo device = card(90, 132, 227, "sm_90a");
  for (const int64_t k : {4096, 14336}) {
    const Sm90Config config = plan_sm90_gemm(mainloop({WeightFormat::nvfp4, 4096, k}, 64), device).main;
    EXPECT_EQ(std::pair(config.blocks, config.cluster()), std::pair(int64_t{128}, 2));
  }
}

TEST(Sm90Config, ATailTakesTheRowsThatWouldBeginAWave) {
  DeviceInfo device = card(90, 132, 227, "sm_90a");
  const LinearArgs over = mainloop({WeightFormat::nvfp4, 34816, 5120}, 128);
  EXPECT_TRUE(plan_sm90_gemm(over, device).tail);
  EXPECT_FALSE(plan_sm90_gemm(mainloop({WeightFormat::nvfp4, 132 * 256, 5120}, 128), device).tail);
  device.batch_invariant = 1;
  EXPECT_FALSE(plan_sm90_gemm(over, device).tail) << "it would cut K otherwise";
}

TEST(Sm90Config, LongPromptsUnpackLosslessWeightsLeastOften) {
  for (const auto& [n, k] : {std::pair(6144, 4096), {4096, 4096}, {28672, 4096}, {4096, 14336}})
    EXPECT_EQ(plan_sm90_gemm(mainloop({WeightFormat::lossless, n, k}, 4096), card(90, 132, 227, "sm_90a")).main.tokens,
              256);
}

TEST(DecodeConfig, PairsBlocksThatWouldLeaveHalfTheCardEmpty) {
  auto config = [](int64_t hidden, int64_t tokens, int arch = 90) {
    MoeArgs args;
    args.x.shape[0] = args.ids.shape[0] = tokens, args.ids.shape[1] = 8;
    args.down.spec = {WeightFormat::nvfp4, hidden, 768};
    args.gate_up.weight.shape[0] = args.down.weight.shape[0] = 128;
    return DecodeConfig(args, Projection::down, card(arch, 132, 227, "sm_80 sm_90a"));
  };
  EXPECT_TRUE(config(2048, 2).paired && config(2048, 16).paired);
  EXPECT_FALSE(config(2048, 1).paired || config(4096, 16).paired || config(2048, 16, 80).paired);
}

TEST(Sm90Config, TakesARecordedVariantWhereItSuits) {
  DeviceInfo device = card(90, 132, 227, "sm_90a");
  const LinearArgs args = mainloop({WeightFormat::dense, 4096, 4096}, 100);
  auto tile = [&](int64_t variant = 0) {
    const Sm90Config config = plan_sm90_gemm(args, device, variant).main;
    return std::tuple(config.shape, config.tokens, config.splits, config.multicast);
  };
  const auto variants = promising_variants(args, device);
  const auto own = tile(), other = tile(variants.at(5));
  EXPECT_EQ(tile(variants[0]), own);
  EXPECT_NE(other, own);

  Record record;
  device.record = &record;
  Choice& choice = record.choices[linear_problem(args)];
  choice = {"sm90a_linear", variants[5]};
  EXPECT_EQ(tile(), other);
  EXPECT_EQ(tile(variants[0]), own) << "a forced variant comes first";
  for (const Choice& useless :
       {Choice{"sm90a_linear", 100'000}, {"sm90a_linear", -1}, {"cublas_linear", variants[5]}}) {
    choice = useless;
    EXPECT_EQ(tile(), own);
  }
}

TEST(Sm90Config, CoversTheProductAndFits) {
  for (const DeviceInfo& device :
       both_ways({card(90, 132, 227, "sm_90a"), card(90, 7, 99, "sm_90a"), card(90, 1, 227, "sm_90a")})) {
    for (const auto format : kFormats) {
      for (const int64_t n : {1, 256, 2112, 6144, 34816, 151936}) {
        for (const int64_t k : {16, 576, 4096, 28672}) check_plans({.format = format, .n = n, .k = k}, device);
      }
    }
  }
  check_plans({.format = WeightFormat::fp8_block, .n = 960, .k = 576, .gated = 1, .block_rows = 64},
              card(90, 132, 227, "sm_90a"));
}

}  // namespace
}  // namespace wootz::test
