#include "step/plan.h"

#include <cstring>
#include <numbers>
#include <utility>

#include "core/carver.h"
#include "formats/formats.h"
#include "gemm/routing.h"
#include "ops/attention/checks.h"

namespace wootz::persistent {
namespace {

constexpr int kFewestStages = 4, kSumsStages = 4;
/// The bytes of a weight that are fetched into L2 before a choice of experts.
constexpr int64_t kMostAhead = 6 << 20;
/// Fewer do not repay a launch that cannot overlap with its neighbours.
constexpr size_t kFewestSublayers = 4;

/// What some sublayers take of the schedule and of shared memory.
struct Needs {
  int tape_bytes = sizeof(Kind);
  int64_t stage_bytes = 0, x_bytes = 0, router_bytes = 0;
  int64_t pieces = 0, kv_heads = 0;
  bool attends_alike = true;  ///< Layers take turns at two buffers of partial results.

  void add(const AttentionSublayer& s) {
    const Attention a = attention_of(s.attention);
    const int64_t own_pieces = a.heads() * a.dim() / kWarpTileRows;
    attends_alike &= pieces == 0 || (pieces == own_pieces && kv_heads == a.kv_heads());
    pieces = own_pieces, kv_heads = a.kv_heads();
    tape_bytes += sizeof(AttentionPhase);
    take(2 * kStepKeys * 2 * a.dim(), 16 * 2 * a.dim());
    add(s.first.spec), add(s.last.spec);
  }

  void add(const MlpSublayer& s) { add(s.first.spec), add(s.last.spec); }

  void add(const MoeSublayer& s) {
    tape_bytes += sizeof(RoutePhase);
    router_bytes = (2 + 3) * kMostExperts * sizeof(float);  // The logits, and a `TokenRouter`'s scratch.
    take(2 * s.first.spec.k, 0);
    add(s.last.gate_up.spec), add(s.last.down.spec, slots_of(s.last));
  }

  /// All but the phases.
  void lay_out(Schedule& s, const DeviceInfo& device) const {
    constexpr int kSumsBytes = kConsumers * kWarpTileRows * sizeof(float);
    s.sums = {kSumsStages, kSumsBytes, kSumsStages * kSumsBytes};
    s.stages = {stages(device), static_cast<int>(stage_bytes), 0};
    s.shared_memory = s.stages.stages * s.stages.stage_bytes;
    auto take = [&](int64_t bytes) { return std::exchange(s.shared_memory, s.shared_memory + round_up(bytes, 16)); };
    s.x_offset = take(x_bytes), s.router_offset = take(router_bytes), s.sums_offset = take(s.sums.shared_memory());
    s.squares_offset = take(kConsumers * sizeof(float)), s.choices_offset = take(sizeof(Choices));
    s.stages.barriers_offset = take(PipelineLayout::kBarrierBytes);
  }

  bool fit(const DeviceInfo& device) const {
    return tape_bytes <= Schedule::kTapeBytes && attends_alike && kv_heads <= device.sms &&
           stages(device) >= kFewestStages;
  }

 private:
  void add(const WeightSpec& spec, int64_t slots = 1) {
    const FormatInfo& format = info_of(spec);
    tape_bytes += sizeof(GemmPhase);
    take(sizeof(StageHeader) + kConsumers * tiles_per_turn(format) * format.tile_bytes, 2 * slots * spec.k);
  }

  void take(int64_t of_stage, int64_t of_x) {
    stage_bytes = std::max(stage_bytes, round_up(of_stage, kRowBytes)), x_bytes = std::max(x_bytes, of_x);
  }

  int stages(const DeviceInfo& device) const {
    constexpr int kOtherBytes = 5 * kKiB;  // More than the sums, the choices and the barriers take.
    const int64_t room = device.shared_memory - x_bytes - router_bytes - kOtherBytes;
    return static_cast<int>(std::min<int64_t>(room / stage_bytes, PipelineLayout::kMaxStages));
  }
};

/// Writes the phases of sublayers, one after another, and gives each its place in the mail.
class Writer {
 public:
  Writer(Plan& plan, const DeviceInfo& device)
      : plan_(plan), blocks_(static_cast<int>(device.sms)), carver_(plan.mail), hidden_(mail(plan.hidden.shape[1])) {}

  void add(const AttentionSublayer& s, const Sublayer* next) {
    const Mail qkv = project(gemm_of(s.first, normalized(s.first)));
    add_to_hidden(gemm_of(s.last, {attend(s, qkv)}), !next);
  }

  void add(const MlpSublayer& s, const Sublayer* next) {
    add_to_hidden(gemm_of(s.last, {project(gemm_of(s.first, normalized(s.first)))}), !next);
  }

  void add(const MoeSublayer& s, const Sublayer* next) {
    const MoeArgs& moe = s.last;
    const int slots = static_cast<int>(slots_of(moe));
    route(s, slots, next ? std::get_if<AttentionSublayer>(&next->ops) : nullptr);
    GemmPhase gate_up = gemm_of(moe.gate_up, {}, slots);
    gate_up.gate = gate_of(moe);
    GemmPhase down = gemm_of(moe.down, {project(gate_up)}, slots);
    down.adds_slots = true;
    add_to_hidden(down, !next);
  }

  void finish() { append(Kind::end), plan_.mail_bytes = carver_.bytes(); }

 private:
  template <class Phase>
  void append(const Phase& phase) {
    std::memcpy(plan_.schedule.tape + std::exchange(written_, written_ + sizeof(phase)), &phase, sizeof(phase));
  }

  Mail mail(int64_t values, int terms = 1) {
    return {carver_.take<char>(2 * values * terms), static_cast<int>(2 * values), terms};
  }

  Input normalized(const LinearArgs& a) const {
    return {hidden_, data_of<const char>(a.norm_weight), 1.0f / a.spec.k, static_cast<float>(a.eps),
            static_cast<float>(a.norm_offset)};
  }

  template <class Weights>
  static GemmPhase gemm_of(const Weights& w, Input x, int slots) {
    const FormatInfo& format = info_of(w.spec);
    return {.format = static_cast<int8_t>(Formats::index_of(w.spec)),
            .slots = slots,
            .x = x,
            .weights = data_of<const char>(w.weight),
            .bias = data_of<const uint16_t>(w.bias),
            .expert_pitch = w.weight.strides[0],
            .bias_stride = static_cast<int>(w.bias.strides[0]),
            .k_blocks = static_cast<int>(k_blocks_of(w.spec)),
            .tile_bytes = format.tile_bytes,
            .stage_tiles = kConsumers * tiles_per_turn(format),
            .warp_tiles = Divisor(warp_tiles_of(w.spec)),
            .has_row_scales = format.row_scales};
  }

  static GemmPhase gemm_of(const LinearArgs& a, Input x) {
    GemmPhase gemm = gemm_of(a, x, 0);
    gemm.gate = {a.activation};
    return gemm;
  }

  /// Its results go to the blocks after those that had the last.
  void deal(GemmPhase gemm, int parts, char* out) {
    gemm.part_size = ceil_div(gemm.slots ? gemm.slots : gemm.k_blocks, parts);
    gemm.results = parts * gemm.warp_tiles.value(), gemm.out = out;
    gemm.first_block = std::exchange(next_block_, (next_block_ + gemm.results) % blocks_);
    append(gemm);
  }

  /// With an activation, each slot has results of its own.
  Mail project(const GemmPhase& gemm) {
    const int slots = std::max(gemm.slots, 1);
    const int width = gemm.gate.activation == Activation::none ? kWarpTileRows : kWarpTilePairs;
    const Mail out = mail(int64_t{slots} * gemm.warp_tiles.value() * width);
    return deal(gemm, slots, out.data), out;
  }

  /// In two parts, if that clearly shortens the longest share.
  void add_to_hidden(GemmPhase gemm, bool is_last) {
    gemm.residual = hidden_;
    if (is_last) return deal(gemm, 1, data_of<char>(plan_.hidden));
    const int units = gemm.slots ? gemm.slots : gemm.k_blocks;
    auto longest = [&](int parts) {
      return ceil_div(parts * gemm.warp_tiles.value(), blocks_) * ceil_div(units, parts);
    };
    const int parts = 5 * longest(2) < 4 * longest(1) ? 2 : 1;
    hidden_ = mail(plan_.hidden.shape[1], parts == 1 ? 1 : Mail::kMostTerms);
    if (parts > 1 && hidden_.data) gemm.out_residual = hidden_.data + parts * hidden_.bytes;
    deal(gemm, parts, hidden_.data);
  }

  Mail attend(const AttentionSublayer& s, Mail qkv) {
    const RopeArgs& r = s.rope;
    const Attention a = attention_of(s.attention);
    const Mail out = mail(a.out.elements());
    auto within = [&](const Tensor& part) {
      return qkv.data ? qkv.data + (data_of<char>(part) - data_of<char>(s.first.out)) : nullptr;
    };
    const int head_blocks = static_cast<int>(std::min<int64_t>(blocks_ / a.kv_heads(), kMostSplits / 2));
    AttentionPhase phase{
        .interleaved = r.interleaved != 0,
        .dim = static_cast<int>(a.dim()),
        .half = static_cast<int>(r.cos_sin.shape[1] / 2),
        .qkv = {within(r.q), within(r.k), within(r.v)},
        .norm_weights = {data_of<char>(r.q_weight), data_of<char>(r.k_weight), data_of<char>(r.v_weight)},
        .out = out.data,
        .batch = Batch(a),
        .pages = a.pages(),
        .caches = {Rows(a.k_cache), Rows(a.v_cache)},
        .positions = r.positions,
        .slots = r.slots,
        .cos_sin = r.cos_sin,
        .last_position = position_count(r.cos_sin.shape[0] - 1),
        .cache_slots = static_cast<int>(a.k_cache.shape[0] * a.k_cache.shape[1]),
        .page_size = Divisor(std::max<int64_t>(a.k_cache.shape[1], 1)),
        .sinks = a.sinks,
        .scale = static_cast<float>(a.scale * std::numbers::log2e),
        .eps = static_cast<float>(r.eps),
        .offset = static_cast<float>(r.offset),
        .kv_heads = Divisor(a.kv_heads()),
        .group = static_cast<int>(a.group()),
        .head_blocks = head_blocks,
        .block_splits = std::min(kConsumers / kSlices, kMostSplits / head_blocks),
        .pieces = static_cast<int>(a.out.elements() / kWarpTileRows)};
    auto& [partials, lses] = partials_[attentions_ % 2];
    if (const int64_t count = int64_t{phase.pieces} * phase.splits(); attentions_++ < 2)
      partials = carver_.take<float>(count * kWarpTileRows), lses = carver_.take<float>(count);
    phase.partials = partials, phase.lses = lses;
    return append(phase), out;
  }

  void route(const MoeSublayer& s, int slots, const AttentionSublayer* next) {
    auto start_of = [](const LinearArgs& a) {
      return RoutePhase::Ahead{data_of<const char>(a.weight),
                               static_cast<int>(std::min(a.weight.shape[0], kMostAhead))};
    };
    const Router router(s.route);
    const Tensor& shared = s.route.shared_logits;
    append(
        RoutePhase{.rows = static_cast<int>(s.first.spec.n),
                   .x = normalized(s.first),
                   .weight = bytes_of(s.first.weight),
                   .bias = data_of<const uint16_t>(s.first.bias),
                   .logits = carver_.take<float>(s.first.spec.n),
                   .router = router,
                   .shared_logit = shared ? static_cast<int>(data_of<float>(shared) - data_of<float>(s.first.out)) : 0,
                   .group_size = Divisor(router.group_size),
                   .slots = slots,
                   .routed = static_cast<int>(experts_of(s.last) - s.last.shared),
                   .ahead = {next ? start_of(next->first) : RoutePhase::Ahead{},
                             next ? start_of(next->last) : RoutePhase::Ahead{}}});
  }

  Plan& plan_;
  const int blocks_;
  Carver carver_;
  Mail hidden_;
  size_t written_ = 0;
  int next_block_ = 0, attentions_ = 0;
  std::pair<float*, float*> partials_[2];
};

}  // namespace

std::optional<std::vector<Sublayer>> sublayers_of_launch(std::span<const StepOp> ops, const DeviceInfo& device) {
  std::vector<Sublayer> taken;
  Needs needs;
  while (const auto next = first_sublayer(ops)) {
    std::visit([&](const auto& own) { needs.add(own); }, next->ops);
    if (!needs.fit(device) || (!taken.empty() && !is_same(next->hidden(), taken[0].hidden()))) break;
    taken.push_back(*next);
    ops = ops.subspan(next->op_count);
  }
  if (taken.size() < kFewestSublayers) return {};
  return taken;
}

Plan::Plan(std::span<const Sublayer> sublayers, const DeviceInfo& device, void* workspace)
    : schedule{}, hidden(sublayers[0].hidden()), mail(static_cast<char*>(workspace)) {
  Needs needs;
  Writer writer(*this, device);
  for (const Sublayer& sublayer : sublayers) {
    const Sublayer* next = &sublayer == &sublayers.back() ? nullptr : &sublayer + 1;
    std::visit([&](const auto& own) { needs.add(own), writer.add(own, next); }, sublayer.ops);
  }
  writer.finish();
  needs.lay_out(schedule, device);
}

}  // namespace wootz::persistent
