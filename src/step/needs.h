// What some sublayers take of the schedule and of shared memory.
#pragma once

#include <utility>

#include "gemm/routing.h"
#include "ops/attention/checks.h"
#include "step/phases.h"
#include "step/sublayers.h"

namespace wootz::persistent {

class Needs {
 public:
  void add(const Sublayer& s) {
    tape_bytes_ += s.norm.x_weight ? sizeof(BranchPhase) : 0;
    std::visit([&](const auto& own) { add(own); }, s.ops);
  }

  /// All but the phases.
  void lay_out(Schedule& s, const DeviceInfo& device) const {
    s.sums = {kSumsStages, kSumsBytes, kSumsStages * kSumsBytes};
    s.stages = {stages(device), static_cast<int>(stage_bytes_), 0};
    s.shared_memory = s.stages.stages * s.stages.stage_bytes;
    auto take = [&](int64_t bytes) { return std::exchange(s.shared_memory, s.shared_memory + round_up(bytes, 16)); };
    s.x_offset = take(x_bytes_), s.x_scales_offset = take(x_scale_bytes()), s.router_offset = take(router_bytes_);
    s.headers_offset = take(s.stages.stages * sizeof(StageHeader)), s.sums_offset = take(s.sums.shared_memory());
    s.statistics_offset = take(sizeof(Statistics)), s.choices_offset = take(sizeof(Choices));
    s.stages.barriers_offset = take(PipelineLayout::kBarrierBytes);
  }

  bool fit(const DeviceInfo& device) const {
    return tape_bytes_ <= Schedule::kTapeBytes && kv_heads_ <= device.sms && stages(device) >= kFewestStages;
  }

 private:
  static constexpr int kFewestStages = 4, kSumsStages = 4;
  static constexpr int kSumsBytes = kConsumers * kWarpTileRows * sizeof(float);

  void add(const AttentionSublayer& s) {
    const Attention a = attention_of(s.attention);
    kv_heads_ = std::max(kv_heads_, a.kv_heads());
    take(sizeof(AttentionPhase), 2 * kStepKeys * stage_columns(static_cast<int>(a.dim())), 16 * 2 * a.dim());
    add(s.first.args->spec), add(s.last.args->spec);
  }

  void add(const DeltaSublayer& s) {
    take(sizeof(DotsPhase), 2 * s.gates.spec.k, 0);
    take(sizeof(DeltaPhase), kWarpTileRows * delta::kMaxDim * size_of(s.rule.states.dtype), 2 * sizeof(DeltaInputs));
    add(s.first.args->spec), add(s.last.args->spec);
  }

  void add(const MlpSublayer& s) { add(s.first.args->spec), add(s.last.args->spec); }

  void add(const MoeSublayer& s) {
    router_bytes_ = (kMostLogits + 4 * kMostExperts) * sizeof(float);  // The logits, and a `TokenRouter`'s scratch.
    take(sizeof(DotsPhase) + sizeof(ChoicePhase), 2 * s.router.spec.k, 0);
    add(s.moe.gate_up.spec), add(s.moe.down.spec, slots_of(s.moe));
  }

  void add(const WeightSpec& spec, int64_t slots = 1) {
    const FormatInfo& format = info_of(spec);
    take(sizeof(GemmPhase) + (format.tiled ? 0 : sizeof(RowMajor) + Schedule::kDescriptorBytes),
         tiles_per_stage(format) * format.tile_bytes, 2 * slots * spec.k);
  }

  void take(int64_t of_tape, int64_t of_stage, int64_t of_x) {
    tape_bytes_ += of_tape;
    stage_bytes_ = std::max(stage_bytes_, round_up(of_stage, PipelineLayout::kAlignment));
    x_bytes_ = std::max(x_bytes_, of_x);
  }

  int64_t x_scale_bytes() const { return ceil_div(x_bytes_, 2 * kFp8BlockK) * int64_t{sizeof(float)}; }

  int stages(const DeviceInfo& device) const {
    constexpr int kOtherBytes = kSumsStages * kSumsBytes + 2 * PipelineLayout::kBarrierBytes + sizeof(Statistics) +
                                sizeof(Choices) + 2 * 16;  // With what rounds x and its scales up.
    const int64_t room = device.shared_memory - x_bytes_ - x_scale_bytes() - router_bytes_ - kOtherBytes;
    return static_cast<int>(
        std::min<int64_t>(room / (stage_bytes_ + int64_t{sizeof(StageHeader)}), PipelineLayout::kMaxStages));
  }

  int64_t tape_bytes_ = sizeof(Kind), stage_bytes_ = 0, x_bytes_ = 0, router_bytes_ = 0, kv_heads_ = 0;
};

}  // namespace wootz::persistent
