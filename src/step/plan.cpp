#include "step/plan.h"

#include <cstring>
#include <map>
#include <numbers>
#include <utility>

#include "core/carver.h"
#include "formats/formats.h"
#include "step/division.h"
#include "step/needs.h"

namespace wootz::persistent {
namespace {

/// The bytes of a weight that are fetched into L2 before a choice of experts.
constexpr int64_t kMostAhead = 6 << 20;
/// Fewer do not repay a launch that cannot overlap with its neighbours.
constexpr size_t kFewestSublayers = 4;

/// A view of the row `whole`, as it lies in a copy of that whose values may be of another dtype.
Tensor moved(Tensor view, const Tensor& whole, void* copy, DType dtype) {
  const int64_t first = (data_of<char>(view) - data_of<char>(whole)) / size_of(whole.dtype);
  view.data = copy ? static_cast<char*>(copy) + first * size_of(dtype) : nullptr, view.dtype = dtype;
  return view;
}

/// Writes the phases of sublayers, one after another, and gives each its place in the mail.
class Writer {
 public:
  Writer(Plan& plan, const DeviceInfo& device)
      : plan_(plan), blocks_(static_cast<int>(device.sms)), carver_(plan.mail), hidden_(mail(plan.hidden.shape[1])) {
    if (plan.branch) branch_ = mail(plan.hidden.shape[1]);
  }

  void add(const Sublayer& s, const Sublayer* next) {
    sublayer_ = &s, next_ = next;
    const Input x = normalized(s.norm);
    std::visit([&](const auto& own) { add(own, x); }, s.ops);
  }

  void finish() { append(Kind::end), plan_.mail_bytes = carver_.bytes(); }

 private:
  struct Gemm : GemmPhase {
    std::optional<RowMajor> sequel;
  };

  void add(const AttentionSublayer& s, const Input& x) {
    const Mail qkv = project(gemm_of(s.first, x));
    end_with(gemm_of(s.last, {attend(s, qkv)}));
  }

  void add(const DeltaSublayer& s, const Input& x) {
    float* const gates = dots(s.gates, x);
    recur(s, project(gemm_of(s.first, {})), gates);
    end_with(gemm_of(s.last, {}));
  }

  void add(const MlpSublayer& s, const Input& x) { end_with(gemm_of(s.last, {project(gemm_of(s.first, x))})); }

  void add(const MoeSublayer& s, const Input& x) {
    const MoeArgs& moe = s.moe;
    const int slots = static_cast<int>(slots_of(moe));
    choose(s, dots(s.router, x), slots);
    Gemm gate_up = gemm_of(moe.gate_up, {}, Rounding::of_x(moe), slots, /*adds_slots=*/false);
    gate_up.gate = gate_of(moe);
    end_with(gemm_of(moe.down, {project(gate_up)}, Rounding::of_hidden(moe), slots, /*adds_slots=*/true));
  }

  template <class Phase>
  void append(const Phase& phase) {
    std::memcpy(plan_.schedule.tape + std::exchange(written_, written_ + sizeof(phase)), &phase, sizeof(phase));
  }

  Mail mail(int64_t values, int terms = 1) {
    return {carver_.take<char>(2 * values * terms), static_cast<int>(2 * values), terms};
  }

  /// What the sublayer's first phase is to receive.
  Input normalized(const RmsNormArgs& a) {
    auto norm_by = [&](const Tensor& weight) {
      return Norm{data_of<const char>(weight), 1.0f / a.x.shape[1], static_cast<float>(a.eps),
                  static_cast<float>(a.offset)};
    };
    if (!a.x_weight) return {hidden_, norm_by(a.weight)};
    const Mail before = std::exchange(hidden_, mail(a.x.shape[1]));
    append(BranchPhase{.branch = {branch_, norm_by(a.x_weight)},
                       .hidden = before,
                       .scale = data_of<const uint16_t>(a.residual_scale),
                       .out = !next_ && sublayer_->branch ? data_of<char>(plan_.hidden) : hidden_.data,
                       .weight = data_of<const char>(a.weight)});
    return {};
  }

  template <class Weights>
  Gemm gemm_of(const Weights& w, const Input& x, const Rounding& rounding, int slots, bool adds_slots) {
    const WeightSpec& spec = w.spec;
    const FormatInfo& format = info_of(spec);
    Gemm gemm{{.format = static_cast<int8_t>(Formats::index_of(spec)),
               .row_major = !format.tiled,
               .has_row_scales = format.row_scales,
               .stage_tiles = static_cast<int8_t>(tiles_per_stage(format)),
               .window = static_cast<int8_t>(kWindow + (format.bits == 16)),
               .slots = static_cast<int8_t>(slots),
               .adds_slots = adds_slots,
               .x = x,
               .weights = data_of<const char>(w.weight),
               .bias = data_of<const uint16_t>(w.bias),
               .expert_pitch = w.weight.strides[0],
               .bias_stride = static_cast<int>(w.bias.strides[0]),
               .k_blocks = static_cast<int>(k_blocks_of(spec)),
               .warp_tiles = Divisor(warp_tiles_of(spec)),
               .tile_bytes = static_cast<int16_t>(format.tile_bytes)}};
    if (format.tiled) return gemm;

    const Tensor& scales = w.weight_scales;
    const int place = Schedule::kTapeBytes - static_cast<int>(plan_.described.size() + 1) * Schedule::kDescriptorBytes;
    plan_.described.push_back({w.weight, spec, plan_.schedule.last_descriptor = place});
    gemm.sequel =
        RowMajor{.descriptor = place,
                 .expert_pairs = static_cast<int>(spec.n / row_of(spec, 1, 0)),
                 .x_vectors = static_cast<int>((adds_slots ? slots : 1) * spec.k / 8),
                 .slot_vectors = Divisor(spec.k / 8),
                 .rounding = rounding,
                 .scales = is_quantized(spec) ? data_of<const float>(scales) : nullptr,
                 .expert_scales = static_cast<int>(scales.strides[0]),
                 .row_scales = format.block_scales ? static_cast<int>(scales.strides[scales.dims - 2]) : 1,
                 .row_shift = format.block_scales ? std::countr_zero(static_cast<uint64_t>(spec.block_rows)) : 0,
                 .pair_rows = static_cast<int>(row_of(spec, 1, 0)),
                 .run_rows = static_cast<int>(spec.gated ? spec.n / 2 : kWarpTilePairs),
                 .block_scales = format.block_scales};
    return gemm;
  }

  Gemm gemm_of(const Projection& p, const Input& x) {
    Gemm gemm = gemm_of(*p.args, x, Rounding(p.quantizer), 0, /*adds_slots=*/false);
    gemm.gate = {p.args->activation};
    return gemm;
  }

  /// Its results go to the blocks after those that had the last.
  void deal(Gemm gemm, int parts, char* out) {
    divide(gemm, parts, blocks_);
    gemm.out = out, gemm.leftovers.sums = carver_.take<float>(gemm.leftovers.blocks * kWarpTileRows);
    gemm.first_block = static_cast<int16_t>(next_block_);
    next_block_ = (next_block_ + gemm.results + gemm.leftovers.blocks) % blocks_;
    append<GemmPhase>(gemm);
    if (gemm.sequel) append(*gemm.sequel);
  }

  /// With an activation, each slot has results of its own.
  Mail project(const Gemm& gemm) {
    const int slots = std::max<int>(gemm.slots, 1);
    const int width = gemm.gate.activation == Activation::none ? kWarpTileRows : kWarpTilePairs;
    const Mail out = mail(int64_t{slots} * gemm.warp_tiles.value() * width);
    return deal(gemm, slots, out.data), out;
  }

  /// The sublayer's last GEMM.
  void end_with(Gemm gemm) {
    const bool adds = !sublayer_->branch;
    if (adds) gemm.residual = hidden_;
    if (!next_) return deal(gemm, 1, data_of<char>(adds ? plan_.hidden : sublayer_->branch));
    const int parts = best_parts(gemm, blocks_);
    const Mail out = (adds ? hidden_ : branch_) = mail(plan_.hidden.shape[1], parts + (adds && parts > 1));
    deal(gemm, parts, out.data);
  }

  Mail attend(const AttentionSublayer& s, Mail qkv) {
    const RopeArgs& r = s.rope;
    const Attention a = attention_of(s.attention);
    const Mail out = mail(a.out.elements());
    auto within = [&](const Tensor& part) {
      return part ? data_of<const char>(moved(part, s.first.args->out, qkv.data, part.dtype)) : nullptr;
    };
    auto pitch = [](const Tensor& heads) { return static_cast<int>(bytes_of(heads).strides[1]); };
    const Tensor gates = s.gate ? s.gate->gates : Tensor{};
    const int head_blocks = static_cast<int>(std::min<int64_t>(blocks_ / a.kv_heads(), kMostSplits / 2));
    AttentionPhase phase{
        .interleaved = r.interleaved != 0,
        .dim = static_cast<int>(a.dim()),
        .half = static_cast<int>(r.cos_sin.shape[1] / 2),
        .qkv = {within(r.q), within(r.k), within(r.v)},
        .head_bytes = {pitch(r.q), pitch(r.k), pitch(r.v)},
        .gate_bytes = pitch(gates),
        .gates = within(gates),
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
        .block_splits = std::min(kConsumers / slices_of(static_cast<int>(a.dim())), kMostSplits / head_blocks),
        .pieces = static_cast<int>(a.out.elements() / kWarpTileRows)};
    auto& [turns, buffers] = partials_[{phase.pieces, phase.splits()}];
    auto& [partials, lses] = buffers[turns % 2];
    if (const int64_t count = int64_t{phase.pieces} * phase.splits(); turns++ < 2)
      partials = carver_.take<float>(count * kWarpTileRows), lses = carver_.take<float>(count);
    phase.partials = partials, phase.lses = lses;
    return append(phase), out;
  }

  void recur(const DeltaSublayer& s, Mail inputs, float* gates) {
    DeltaRuleArgs a = s.rule;
    for (Tensor* own : {&a.q, &a.k, &a.v, &a.z}) *own = moved(*own, s.first.args->out, inputs.data, own->dtype);
    for (Tensor* own : {&a.a, &a.b}) *own = moved(*own, s.gates.out, gates, DType::float32);
    const delta::Heads heads(a);
    const int pieces = heads.value_heads() * kHeadPieces;
    append(DeltaPhase{.wide_states = a.states.dtype == DType::float32,
                      .pieces = pieces,
                      .group = Divisor(heads.group),
                      .batch = delta::Batch(a),
                      .in = delta::Inputs<uint16_t>(a),
                      .gates = delta::Gates<float>(a),
                      .z = a.z,
                      .states = bytes_of(a.states),
                      .norm_weight = data_of<const uint16_t>(a.norm_weight),
                      .eps = static_cast<float>(a.eps),
                      .out = mail(heads.width()).data,
                      .factors = mail(heads.width()).data});
  }

  float* dots(const LinearArgs& a, const Input& x) {
    float* const out = carver_.take<float>(a.spec.n);
    append(DotsPhase{.rows = static_cast<int>(a.spec.n),
                     .row_bytes = static_cast<int>(2 * a.spec.k),
                     .x = x,
                     .weight = bytes_of(a.weight),
                     .bias = data_of<const uint16_t>(a.bias),
                     .out = out});
    return out;
  }

  void choose(const MoeSublayer& s, const float* logits, int slots) {
    const Router router(s.route);
    const Tensor& shared = s.route.shared_logits;
    ChoicePhase phase{
        .rows = static_cast<int>(s.router.spec.n),
        .logits = logits,
        .router = router,
        .shared_logit = shared ? static_cast<int>(data_of<float>(shared) - data_of<float>(s.router.out)) : 0,
        .group_size = Divisor(router.group_size),
        .slots = slots,
        .routed = static_cast<int>(experts_of(s.moe) - s.moe.shared)};
    auto look_ahead = [&](const auto& next) {
      if constexpr (requires { next.first; }) {
        const Tensor& w = next.first.args->weight;
        const int64_t bytes = w.dims == 1 || row_pitch(w) == row_bytes(w) ? w.elements() * size_of(w.dtype) : 0;
        phase.ahead = data_of<const char>(w), phase.ahead_bytes = static_cast<int>(std::min(bytes, kMostAhead));
      }
    };
    if (next_) std::visit(look_ahead, next_->ops);
    append(phase);
  }

  /// Layers that attend alike take turns at two buffers of partial results and their lses.
  struct Partials {
    int turns;
    std::pair<float*, float*> buffers[2];
  };

  Plan& plan_;
  const int blocks_;
  Carver carver_;
  Mail hidden_, branch_ = {};
  const Sublayer *sublayer_ = nullptr, *next_ = nullptr;
  size_t written_ = 0;
  int next_block_ = 0;
  std::map<std::pair<int, int>, Partials> partials_;
};

}  // namespace

std::optional<std::vector<Sublayer>> sublayers_of_launch(std::span<const StepOp> ops, const DeviceInfo& device) {
  std::vector<Sublayer> taken;
  Needs needs;
  size_t fitting = 0;
  while (taken.size() < fitting + kFewestSublayers) {
    const auto next = first_sublayer(ops);
    if (!next || (!taken.empty() && !next->follows(taken.back()))) break;
    needs.add(*next);
    fitting += needs.fit(device);
    taken.push_back(*next);
    ops = ops.subspan(next->op_count);
  }
  // The rest are to be enough for a launch too.
  const bool leaves_some = taken.size() > fitting && fitting >= 2 * kFewestSublayers;
  for (const size_t kept = leaves_some ? taken.size() - kFewestSublayers : fitting; taken.size() > kept;)
    taken.pop_back();
  // Only an addition writes the hidden states back.
  if (!taken.empty() && taken.back().branch && !taken.back().norm.x_weight) taken.pop_back();
  if (taken.size() < kFewestSublayers) return {};
  return taken;
}

Plan::Plan(std::span<const Sublayer> sublayers, const DeviceInfo& device, void* workspace)
    : schedule{},
      hidden(sublayers[0].hidden()),
      branch(sublayers[0].norm.x_weight ? sublayers[0].norm.x : Tensor{}),
      mail(static_cast<char*>(workspace)) {
  Needs needs;
  Writer writer(*this, device);
  for (const Sublayer& sublayer : sublayers) {
    needs.add(sublayer);
    writer.add(sublayer, &sublayer == &sublayers.back() ? nullptr : &sublayer + 1);
  }
  writer.finish();
  needs.lay_out(schedule, device);
}

}  // namespace wootz::persistent
