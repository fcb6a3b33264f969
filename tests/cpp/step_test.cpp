// A step's ops, and the launches that are planned for them on a card that need not be present.

#include "step/division.h"
#include "step/plan.h"
#include "support.h"

namespace wootz::test {
namespace {

using namespace persistent;

/// MLPs in NVFP4, whose tensors have no memory.
std::vector<StepOp> mlps(int count, int64_t hidden, int64_t width, int64_t tokens = 1) {
  Addresses at;
  const Tensor states = at(DType::bfloat16, {tokens, hidden}), inner = at(DType::bfloat16, {tokens, width});
  const WeightSpec first{WeightFormat::nvfp4, 2 * width, hidden, 1}, last{WeightFormat::nvfp4, hidden, width};
  const LinearArgs gate_up{.out = inner,
                           .x = states,
                           .weight = at(DType::uint8, {packed_size(first)}),
                           .spec = first,
                           .activation = Activation::silu,
                           .normalized = at(DType::bfloat16, {tokens, hidden}),
                           .norm_weight = at(DType::bfloat16, {hidden})};
  const LinearArgs down{
      .out = states, .x = inner, .weight = at(DType::uint8, {packed_size(last)}), .spec = last, .residual = states};
  std::vector<StepOp> ops;
  while (count-- > 0) ops.insert(ops.end(), {gate_up, down});
  return ops;
}

DeviceInfo hopper(int64_t shared_kib = 227) { return card(90, 132, shared_kib, "sm_90a"); }

size_t taken(const std::vector<StepOp>& ops, const DeviceInfo& device = hopper()) {
  const auto sublayers = sublayers_of_launch(ops, device);
  return sublayers ? sublayers->size() : 0;
}

TEST(Step, TakesWholeSublayersOfOneToken) {
  EXPECT_EQ(taken(mlps(6, 4096, 14336)), 6);
  EXPECT_EQ(taken(mlps(3, 4096, 14336)), 0);
  EXPECT_EQ(taken(mlps(6, 4096, 14336, /*tokens=*/2)), 0);
  EXPECT_EQ(taken(mlps(6, 4096, 14368)), 0);
  EXPECT_EQ(taken(mlps(6, 4096, 14336), hopper(99)), 0) << "x leaves too few stages";

  auto ops = mlps(6, 4096, 14336);
  std::get<LinearArgs>(ops[9]).residual = {};
  EXPECT_EQ(taken(ops), 4);
}

TEST(Step, LeavesEnoughForAnotherLaunch) {
  const size_t most = taken(mlps(300, 64, 64));
  EXPECT_EQ(taken(mlps(most, 64, 64)), most);
  EXPECT_EQ(taken(mlps(most + 1, 64, 64)), most - 3);
  EXPECT_EQ(taken(mlps(most + 4, 64, 64)), most);
}

TEST(Step, PlansWithinTheParametersAndSharedMemory) {
  for (const int64_t hidden : {64, 2048, 8192}) {
    for (const int64_t width : {64, 9728, 53248}) {
      const auto ops = mlps(300, hidden, width);
      const auto sublayers = sublayers_of_launch(ops, hopper()).value();
      EXPECT_GT(sublayers.size(), 64);
      EXPECT_LT(2 * sublayers.size() * sizeof(GemmPhase), Schedule::kTapeBytes);
      const Plan plan(sublayers, hopper(), nullptr);
      EXPECT_LE(plan.schedule.shared_memory, hopper().shared_memory);
      EXPECT_GE(plan.mail_bytes, std::ssize(sublayers) * 2 * (hidden + width));
    }
  }
}

TEST(Step, SplitsLeftoversIntoSegmentsThatAreNotEmpty) {
  for (const int blocks : {3, 78, 132}) {
    for (int warp_tiles = 1; warp_tiles < 400; ++warp_tiles) {
      for (const int k_blocks : {1, 5, 9, 32, 76}) {
        GemmPhase gemm{.row_major = warp_tiles % 2 != 0,
                       .stage_tiles = 4,
                       .k_blocks = k_blocks,
                       .warp_tiles = Divisor(warp_tiles)};
        const int parts = best_parts(gemm, blocks);
        divide(gemm, parts, blocks);
        const int segments = gemm.leftovers.segments.value(), size = gemm.leftovers.segment_size;
        ASSERT_EQ(gemm.results + gemm.leftovers.blocks / segments, parts * warp_tiles);
        if (segments == 1) continue;
        const int of_last_part = k_blocks - (parts - 1) * gemm.part_size;
        ASSERT_LE(gemm.leftovers.blocks, std::min(blocks, gemm.results));
        ASSERT_GE(gemm.results, (parts - 1) * warp_tiles);
        ASSERT_TRUE((segments - 1) * size < of_last_part && of_last_part <= segments * size);
      }
    }
  }
}

TEST(Step, RunsItsOpsInOrderOnceAllHavePassed) {
  Context context;
  std::vector<float> states = {1, 2}, inner(2), swap = {0, 1, 1, 0};
  const Tensor x = floats(states, {1, 2}), y = floats(inner, {1, 2}), weight = floats(swap, {2, 2});
  const WeightSpec spec{.n = 2, .k = 2};
  StepOp ops[] = {LinearArgs{.out = y, .x = x, .weight = weight, .spec = spec},
                  LinearArgs{.out = x, .x = y, .weight = weight, .spec = spec, .residual = x}};
  EXPECT_FALSE(fuses_steps(context));
  step(context, {.ops = ops, .op_count = 2});
  EXPECT_EQ(states, (std::vector<float>{2, 4}));

  std::get<LinearArgs>(ops[1]).workspace = weight;
  EXPECT_EQ(error_of([&] { step(context, {.ops = ops, .op_count = 2}); }),
            "step: an op has a workspace, expected only the step's");
  EXPECT_EQ(inner, (std::vector<float>{2, 1}));
}

}  // namespace
}  // namespace wootz::test
