#include "step/sublayers.h"

#include "epilogue/norm.h"
#include "gemm/routing.h"
#include "ops/attention/checks.h"
#include "step/phases.h"

namespace wootz::persistent {
namespace {

/// Whether `part` is dense, and an aligned part of the row `whole`.
bool lies_in(const Tensor& part, const Tensor& whole, int64_t alignment) {
  const int64_t offset = data_of<char>(part) - data_of<char>(whole);
  const bool dense = part.dims < 3 || part.shape[1] == 1 || part.strides[1] == part.shape[2];
  return dense && part.dtype == whole.dtype && offset >= 0 && offset % alignment == 0 &&
         offset + part.elements() * size_of(part.dtype) <= row_bytes(whole);
}

bool is_streamed(const WeightSpec& spec) {
  return info_of(spec).tiled && spec.n > 0 && spec.k > 0 && spec.n % kWarpTileRows == 0 && spec.k % kBlockK == 0;
}

bool is_streamed(const LinearArgs& a) {
  return is_streamed(a.spec) && a.out.dtype == a.x.dtype && (a.spec.gated != 0) == (a.activation != Activation::none);
}

bool reads_hidden(const LinearArgs& a) {
  return a.x.shape[0] == 1 && k16BitFloats.contains(a.x.dtype) && a.norm_weight && !a.residual &&
         a.spec.k <= kMostNormalizedColumns && rows_aligned(16, a.x, a.norm_weight);
}

template <class Args>
bool adds(const Args& a, const Tensor& x, const Tensor& hidden) {
  return is_same(a.x, x) && is_same(a.residual, hidden) && is_same(a.out, hidden);
}

bool ends(const LinearArgs& a, const Tensor& x, const Tensor& hidden) {
  return is_streamed(a) && !a.spec.gated && !a.normalized && adds(a, x, hidden);
}

bool same_cache(const Tensor& a, const Tensor& b) {
  return a.data == b.data && a.dtype == b.dtype && std::ranges::equal(a.shape, b.shape) &&
         std::ranges::equal(a.strides, b.strides);
}

bool is_covered(const AttentionSublayer& s) {
  const RopeArgs& r = s.rope;
  const Attention a = attention_of(s.attention);
  const Tensor& qkv = s.first.out;
  const bool connected = r.q && r.v && lies_in(r.q, qkv, 16) && lies_in(r.k, qkv, 16) && lies_in(r.v, qkv, 16) &&
                         is_same(a.q, r.q) && lies_in(a.q, qkv, 16) && same_cache(a.k_cache, r.k_cache) &&
                         same_cache(a.v_cache, r.v_cache) && lies_in(a.out, s.last.x, 16);
  const bool rotates = r.cos_sin.dtype == DType::float32 && r.cos_sin.shape[1] % (r.interleaved ? 8 : 16) == 0 &&
                       (r.cos_sin.shape[1] == 0 || rows_aligned(16, r.cos_sin)) &&
                       rows_aligned(16, r.q_weight, r.k_weight, r.v_weight) && !r.k_scale && !r.v_scale;
  const bool attends = a.tokens() == 1 && a.requests() == 1 && (a.dim() == 64 || a.dim() == 128) &&
                       a.value_dim() == a.dim() && a.group() <= 16 && in_eights(a) && !a.fp8() && !a.k_scale &&
                       !a.v_scale && a.k_cache.shape[0] * a.k_cache.shape[1] <= kMaxPositions;
  const bool plain = a.scale > 0 && !a.transforms_scores() && !a.split_len && !a.lse && !a.out_scale;
  return is_streamed(s.first) && !s.first.spec.gated && connected && rotates && attends && plain &&
         ends(s.last, a.out, s.first.x);
}

bool is_covered(const MlpSublayer& s) {
  return is_streamed(s.first) && s.first.spec.gated && ends(s.last, s.first.out, s.first.x);
}

bool is_covered(const MoeSublayer& s) {
  const LinearArgs& router = s.first;
  const RouteArgs& route = s.route;
  const MoeArgs& moe = s.last;
  const bool scores = !is_quantized(router.spec) && !router.spec.gated && rows_aligned(16, router.weight) &&
                      router.out.dtype == DType::float32 && router.spec.n <= 2 * kMostExperts;
  const bool routes = route.logits.data == router.out.data && lies_in(route.logits, router.out, 4) &&
                      (!route.shared_logits || lies_in(route.shared_logits, router.out, 4)) &&
                      route.logits.shape[1] <= std::min<int64_t>(kMostExperts, experts_of(moe) - moe.shared);
  return scores && routes && is_same(moe.ids, route.ids) && is_same(moe.weights, route.weights) && !moe.expert_map &&
         slots_of(moe) <= kMostSlots && is_streamed(moe.gate_up.spec) && is_streamed(moe.down.spec) &&
         adds(moe, router.normalized, router.x);
}

template <class Own, class... Args>
std::optional<Sublayer> match(std::span<const StepOp> ops) {
  size_t at = 0;
  if (ops.size() < sizeof...(Args) || !(std::holds_alternative<Args>(ops[at++]) && ...)) return {};
  at = 0;
  const Own own{std::get<Args>(ops[at++])...};
  if (!reads_hidden(own.first) || !is_covered(own)) return {};
  return Sublayer{own, sizeof...(Args)};
}

}  // namespace

bool is_same(const Tensor& a, const Tensor& b) {
  return a.data == b.data && a.dtype == b.dtype && a.elements() == b.elements();
}

std::optional<Sublayer> first_sublayer(std::span<const StepOp> ops) {
  if (auto found = match<AttentionSublayer, LinearArgs, RopeArgs, AttentionArgs, LinearArgs>(ops)) return found;
  if (auto found = match<MoeSublayer, LinearArgs, RouteArgs, MoeArgs>(ops)) return found;
  return match<MlpSublayer, LinearArgs, LinearArgs>(ops);
}

}  // namespace wootz::persistent
