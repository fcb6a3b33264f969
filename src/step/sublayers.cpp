#include "step/sublayers.h"

#include <utility>

#include "epilogue/norm.h"
#include "gemm/routing.h"
#include "ops/attention/checks.h"
#include "ops/rope/kernels.h"
#include "step/phases.h"

namespace wootz::persistent {
namespace {

// How ops are connected.

/// Whether two tensors with dense rows are the same values.
bool is_same(const Tensor& a, const Tensor& b) {
  return a.data == b.data && a.dtype == b.dtype && a.elements() == b.elements();
}

bool is_dense(const Tensor& heads) { return heads.shape[1] == 1 || heads.strides[1] == heads.shape[2]; }

bool same_view(const Tensor& a, const Tensor& b) {
  auto same_stride = [&](int d) { return a.shape[d] <= 1 || a.strides[d] == b.strides[d]; };
  return is_same(a, b) && std::ranges::equal(a.shape, b.shape) && std::ranges::all_of(std::array{0, 1, 2}, same_stride);
}

/// Whether `part`, or each of its heads, is an aligned part of the row `whole`.
bool lies_in(const Tensor& part, const Tensor& whole, int64_t alignment) {
  const Tensor bytes = bytes_of(part);
  const int64_t offset = data_of<char>(part) - data_of<char>(whole);
  const int64_t last = part.dims < 3 ? 0 : (part.shape[1] - 1) * bytes.strides[1];
  return part && part.dtype == whole.dtype && offset >= 0 && last >= 0 && rows_aligned(alignment, part, whole) &&
         offset + last + part.shape[part.dims - 1] * size_of(part.dtype) <= row_bytes(whole);
}

Quantizer static_fp8(const Tensor& scale) {
  return {.format = scale ? Quantization::fp8_static : Quantization::none, .scale = scale};
}

/// What an op has written.
struct Value {
  Tensor data;
  Quantizer quantizer;

  bool is_floats() const { return quantizer.format == Quantization::none; }
  bool is(const Tensor& floats) const { return is_floats() && is_same(data, floats); }

  /// Whether it is the input of any such op. It then becomes the result.
  bool goes_through(const QuantizeArgs* op) {
    if (!op) return true;
    return std::exchange(*this, {op->out, op->quantizer}).is(op->x);
  }

  /// Whether it is the operand of that GEMM, in a form that a `Rounding` can make.
  bool feeds(const Tensor& x, const Tensor& x_scales) const {
    const Quantizer& q = quantizer;
    if (!is_same(x, data)) return false;
    switch (q.format) {
      case Quantization::none: return !x_scales;
      case Quantization::fp8_static: return q.scale.elements() == 1 && is_same(x_scales, q.scale) && !q.power_of_two;
      case Quantization::fp8_token: return !q.scale && same_view(x_scales, q.scales);
      case Quantization::fp8_group: return !q.scale && same_view(x_scales, q.scales) && q.group_columns == kFp8BlockK;
      default: return false;
    }
  }
};

Value result_of(const LinearArgs& a) { return {a.out, static_fp8(a.out_scale)}; }

RmsNormArgs norm_within(const LinearArgs& a) {
  return {.out = a.normalized,
          .x = a.x,
          .weight = a.norm_weight,
          .eps = a.eps,
          .quantizer = static_fp8(a.x_scales),
          .offset = a.norm_offset};
}

// What the phases can do.

/// Whether the aligned vectors around any of its values lie within it.
bool is_in_whole_vectors(const Tensor& t) {
  int64_t span = 1;
  for (int d = 0; d < t.dims; ++d) {
    if (t.strides[d] < 0) return false;
    span += (t.shape[d] - 1) * t.strides[d];
  }
  return (reinterpret_cast<uintptr_t>(t.data) | span * size_of(t.dtype)) % 16 == 0;
}

template <class Weights>
bool is_streamed(const Weights& w) {
  const WeightSpec& spec = w.spec;
  const FormatInfo& format = info_of(spec);
  if (spec.n == 0 || spec.k == 0 || spec.n % kWarpTileRows || spec.k % format.block_k) return false;
  if (format.tiled) return true;
  const Tensor weight = bytes_of(w.weight);
  const int64_t pitch = weight.strides[weight.dims - 2];
  const bool stacks = weight.dims == 2 || weight.shape[0] == 1 || weight.strides[0] == spec.n * pitch;
  const bool scales = format.block_scales ? spec.block_rows >= kWarpTileRows && is_in_whole_vectors(w.weight_scales)
                                          : rows_aligned(16, w.weight_scales);
  return !format.has_group_scales() && rows_aligned(16, w.weight) && pitch > 0 && pitch <= kMaxPositions &&
         w.weight.elements() / spec.k <= kMaxPositions && stacks && scales;
}

bool is_covered(const RmsNormArgs& a) {
  return a.x.shape[0] == 1 && k16BitFloats.contains(a.x.dtype) && a.weight && !a.round_before_weight &&
         bool(a.residual) == bool(a.x_weight) && a.x.shape[1] % 8 == 0 && a.x.shape[1] <= kMostNormalizedColumns &&
         rows_aligned(16, a.x, a.weight, a.residual, a.x_weight);
}

/// Whether its rows can be dealt to the blocks one by one.
bool is_dotted(const LinearArgs& a) {
  return !is_quantized(a.spec) && a.activation == Activation::none && !a.residual && !a.out_scale &&
         rows_aligned(16, a.weight) && a.spec.n <= 2 * kMostExperts;
}

bool is_covered(const AttentionSublayer& s) {
  const RopeArgs& r = s.rope;
  const Attention a = attention_of(s.attention);
  const Tensor& qkv = s.first.args->out;
  const bool connected = lies_in(r.q, qkv, 16) && lies_in(r.k, qkv, 16) && lies_in(r.v, qkv, 16) &&
                         same_view(a.q, r.q) && same_view(a.k_cache, r.k_cache) && same_view(a.v_cache, r.v_cache) &&
                         is_dense(a.out);
  const bool rotates = r.cos_sin.dtype == DType::float32 && rotates_in_eights(r) &&
                       (r.cos_sin.shape[1] == 0 || rows_aligned(16, r.cos_sin)) &&
                       rows_aligned(16, r.q_weight, r.k_weight, r.v_weight) && !r.k_scale && !r.v_scale;
  const bool attends = a.tokens() == 1 && a.requests() == 1 && is_head_dim(a.dim()) && a.value_dim() == a.dim() &&
                       a.group() <= 16 && in_eights(a) && !a.fp8() && !a.k_scale && !a.v_scale &&
                       a.k_cache.shape[0] * a.k_cache.shape[1] <= kMaxPositions;
  const bool plain = a.scale > 0 && !a.transforms_scores() && !a.split_len && !a.lse;
  const bool gates = !s.gate || (s.gate->activation == Activation::sigmoid && !s.gate->weight &&
                                 lies_in(s.gate->gates, qkv, 4) && s.gate->gates.shape[2] == a.dim());
  return connected && rotates && attends && plain && gates;
}

bool is_covered(const DeltaSublayer& s) {
  const DeltaRuleArgs& d = s.rule;
  const delta::Heads heads(d);
  auto all_lie_in = [](const Tensor& whole, int64_t alignment, const auto&... parts) {
    return (lies_in(parts, whole, alignment) && ...);
  };
  const bool connected =
      all_lie_in(s.first.args->out, 16, d.q, d.k, d.v, d.z) && all_lie_in(s.gates.out, size_of(d.a.dtype), d.a, d.b);
  const bool states = heads.key_dim == delta::kMaxDim && heads.value_dim == delta::kMaxDim &&
                      d.states.strides[2] == delta::kMaxDim && rows_aligned(16, d.states);
  return connected && states && is_dotted(s.gates) && d.lengths.shape[0] == 1 && d.conv_weight &&
         delta::inputs_in_vectors(d, 4) && rows_aligned(4, d.norm_weight) && heads.group <= kMostGroup;
}

bool is_covered(const MoeSublayer& s) {
  const auto& [router, route, moe] = s;
  const bool routes = router.out.dtype == DType::float32 && route.logits.data == router.out.data &&
                      lies_in(route.logits, router.out, 4) &&
                      (!route.shared_logits || lies_in(route.shared_logits, router.out, 4)) &&
                      route.logits.shape[1] <= std::min<int64_t>(kMostExperts, experts_of(moe) - moe.shared);
  return is_dotted(router) && routes && is_same(moe.ids, route.ids) && is_same(moe.weights, route.weights) &&
         !moe.expert_map && slots_of(moe) <= kMostSlots && is_streamed(moe.gate_up) && is_streamed(moe.down);
}

/// Goes through the ops of one sublayer.
class Parser {
 public:
  explicit Parser(std::span<const StepOp> ops) : ops_(ops) {}

  std::optional<Sublayer> sublayer() {
    const auto* own_norm = take<RmsNormArgs>();
    const auto* quantize = own_norm ? take<QuantizeArgs>() : nullptr;
    const auto* first = take<LinearArgs>();
    if (!first || bool(first->normalized) == bool(own_norm) || first->residual) return {};
    norm_ = own_norm ? *own_norm : norm_within(*first);
    Value x{norm_.out, norm_.quantizer};
    if (!x.goes_through(quantize)) return {};
    if (!is_covered(norm_) || !x.feeds(own_norm ? first->x : first->normalized, first->x_scales)) return {};
    if (const auto* route = take<RouteArgs>()) return experts(*first, *route, x);

    if (!is_streamed(*first) || (first->spec.gated != 0) != (first->activation != Activation::none)) return {};
    const Projection projection{first, x.quantizer};
    if (first->spec.gated) return finish(MlpSublayer{projection}, result_of(*first));
    if (first->out.dtype != norm_.x.dtype) return {};
    if (const auto* rope = take<RopeArgs>()) return attention(projection, *rope);
    return delta_rule(projection, x);
  }

 private:
  template <class Args>
  const Args* take() {
    const Args* next = at_ < ops_.size() ? std::get_if<Args>(&ops_[at_]) : nullptr;
    return at_ += next != nullptr, next;
  }

  const Tensor& hidden() const { return hidden_of(norm_); }

  std::optional<Sublayer> experts(const LinearArgs& router, const RouteArgs& route, const Value& x) {
    const auto* moe = take<MoeArgs>();
    if (!moe || !x.is(moe->x) || !is_same(moe->residual, hidden()) || !is_same(moe->out, hidden())) return {};
    const MoeSublayer own{router, route, *moe};
    if (!is_covered(own)) return {};
    return Sublayer{norm_, own, {}, static_cast<int>(at_)};
  }

  std::optional<Sublayer> attention(const Projection& first, const RopeArgs& rope) {
    const auto* attention = take<AttentionArgs>();
    if (!attention) return {};
    const AttentionSublayer own{first, rope, *attention, take<GateArgs>()};
    const Value heads{attention->out, static_fp8(attention->out_scale)};
    if (!is_covered(own) || (own.gate && !heads.is(own.gate->x))) return {};
    return finish(own, own.gate ? Value{own.gate->out, own.gate->quantizer} : heads);
  }

  /// Its gates take the floats of x, or else normalise the hidden states alike.
  std::optional<Sublayer> delta_rule(const Projection& first, const Value& x) {
    const auto* gates = take<LinearArgs>();
    const auto* rule = take<DeltaRuleArgs>();
    if (!gates || !rule) return {};
    const bool alike = !norm_.x_weight && is_same(gates->x, norm_.x) && is_same(gates->norm_weight, norm_.weight) &&
                       gates->eps == norm_.eps && gates->norm_offset == norm_.offset;
    const DeltaSublayer own{first, *gates, *rule};
    if (!(gates->normalized ? alike : x.is(gates->x)) || !is_covered(own)) return {};
    return finish(own, {rule->out, rule->quantizer});
  }

  /// With its last projection.
  template <class Own>
  std::optional<Sublayer> finish(Own own, Value x) {
    if (x.is_floats() && x.data.dtype != norm_.x.dtype) return {};
    if (!x.goes_through(take<QuantizeArgs>())) return {};
    const auto* last = take<LinearArgs>();
    if (!last || last->normalized || !x.feeds(last->x, last->x_scales) || !is_streamed(*last) || last->spec.gated)
      return {};
    const bool adds = is_same(last->residual, hidden()) && is_same(last->out, hidden());
    const bool branches = !last->residual && last->out.dtype == hidden().dtype && rows_aligned(16, last->out) &&
                          last->spec.n == hidden().shape[1] && last->out.data != hidden().data;
    if (!adds && !branches) return {};
    own.last = {last, x.quantizer};
    return Sublayer{norm_, own, adds ? Tensor{} : last->out, static_cast<int>(at_)};
  }

  const std::span<const StepOp> ops_;
  size_t at_ = 0;
  RmsNormArgs norm_;
};

}  // namespace

bool Sublayer::follows(const Sublayer& last) const {
  return is_same(hidden(), last.hidden()) && is_same(norm.x_weight ? norm.x : Tensor{}, last.branch);
}

std::optional<Sublayer> first_sublayer(std::span<const StepOp> ops) { return Parser(ops).sublayer(); }

}  // namespace wootz::persistent
