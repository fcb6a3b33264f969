#include "attention/schedule.h"
#include "core/carver.h"

namespace wootz {
namespace {

constexpr int kAllQueries = INT32_MAX;
constexpr int kUnplanned = 32;  ///< The requests that a warp has a lane for.

/// The most rows that a request can have for a KV head.
int64_t most_rows(const Attention& a) { return (a.q_starts ? a.tokens() : 1) * a.group(); }

/// The most tiles of a batch, for all KV heads.
int64_t most_tiles(const Attention& a, int64_t rows) {
  const int64_t ragged = a.tokens() * a.group() / rows + std::min(a.requests() + Requests::kSpare, a.tokens());
  return a.kv_heads() * (a.q_starts ? ragged : a.tokens() * ceil_div(a.group(), rows));
}

/// Returns the bytes used.
int64_t lay_out(Schedule& s, const Attention& a, void* workspace, int64_t queued, int64_t slots, int64_t rows) {
  Carver carver(workspace);
  s.claimed = carver.take<int>(1);
  s.prefix_sums = carver.take<int64_t>(a.requests() + Requests::kSpare);
  s.queue = carver.take<WorkTile>(queued);
  s.splits = carver.take<KvSplit>(slots);
  s.partials.row_fours = static_cast<int>(round_up(a.value_dim(), 16) / 4);
  s.partials.lses = carver.take<float>(rows);
  s.partials.row_sums = carver.take<float>(rows);
  s.partials.values = carver.take<float>(rows * 4 * s.partials.row_fours);
  return carver.bytes();
}

/// Returns the slots needed.
int64_t balance(Schedule& s, const Attention& a) {
  const int64_t requests = std::max<int64_t>(a.requests(), 1), most_keys = requests * a.pages().capacity();
  s.unit_shift = std::countr_zero(static_cast<unsigned>(s.config.keys));
  while (most_keys >> s.unit_shift >= kMaxUnits) ++s.unit_shift;
  for (s.first_stride = 1; s.first_stride * kUnplanned < requests;) s.first_stride *= kUnplanned;
  s.group_tiles = ceil_div(s.pass.rows, s.config.rows);
  s.reads_once = s.group_tiles <= s.config.cluster;
  const int64_t group_ctas = s.group_tiles * a.kv_heads();
  const int64_t most_work_tiles =
      requests * std::max(ceil_div(a.pages().capacity(), s.config.keys * s.config.least), 1);
  const int64_t cta_groups = clamp<int64_t>(s.config.blocks / group_ctas, 1, most_work_tiles);
  s.cta_groups = Divisor(cta_groups), s.group_ctas = Divisor(group_ctas);
  s.request_groups = Divisor(std::max<int64_t>(cta_groups / requests, 1));
  s.group_requests = Divisor(ceil_div(requests, cta_groups));
  s.blocks = cta_groups * group_ctas;
  return cta_groups > 1 ? 2 * s.blocks : 0;  // A share may end one request and begin another.
}

int64_t deal_fixed_splits(Schedule& s, const Attention& a) {
  s.group_tiles = ceil_div(s.pass.rows, s.config.rows);
  s.reads_once = s.group_tiles == 1;
  s.group_ctas = Divisor(s.group_tiles * a.kv_heads());
  const int64_t tiles = int64_t{s.requests} * s.group_ctas.value();
  s.tiles = Divisor(position_count(tiles));
  // Tiles that cannot fill the card evenly in one round get small helpers, which fill the gaps in later ones.
  const int64_t at_once = std::max<int64_t>(s.config.blocks / tiles, 1);
  const bool even = 10 * at_once * tiles >= 9 * s.config.blocks;
  // The workspace has room for twice the rows that the card holds, and the narrowest tiles have half.
  const int64_t slots = (s.config.rows < kLeastRows ? 4 : 2) * s.config.blocks / tiles;
  const int64_t fixed_splits = s.fixed_splits.of(std::max(a.pages().capacity() - 1, 0)) + 1;
  s.most_splits = static_cast<int>(even && at_once == 1 ? 1 : std::min(slots, fixed_splits));
  const int64_t tile_blocks = std::min<int64_t>(even ? at_once : slots, s.most_splits);
  s.helpers = Divisor(std::max<int64_t>(tile_blocks - 1, 1));
  s.first_share =
      even ? 1.0f / static_cast<float>(at_once) : static_cast<float>(tiles) / static_cast<float>(s.config.blocks);
  s.blocks = tiles * tile_blocks;
  return s.most_splits > 1 ? tiles * s.most_splits : 0;
}

int64_t queue(Schedule& s, const Attention& a) {
  constexpr int64_t kL2Bytes = int64_t{16} << 20;
  s.l2_keys = static_cast<int>(kL2Bytes / ((a.dim() + a.value_dim()) * size_of(a.k_cache.dtype)));

  const int64_t tiles = most_tiles(a, s.config.rows);
  s.most_tiles = position_count(tiles);
  const int64_t fewest_tiles = a.kv_heads() * ceil_div(s.pass.rows, s.config.rows);
  const int64_t worthwhile =
      s.config.order == Order::free ? a.pages().capacity() / (s.config.keys * s.config.least) : 1;
  s.most_splits = static_cast<int>(std::max<int64_t>(std::min(s.config.blocks / fewest_tiles, worthwhile), 1));
  const int64_t slots = s.most_splits > 1 ? std::min<int64_t>(tiles * s.most_splits, s.config.blocks) : 0;
  s.blocks = std::max(tiles, slots);
  return slots;
}

}  // namespace

std::vector<Pass> passes_of(const Attention& a) {
  auto rows = [&](int64_t queries) { return static_cast<int>(std::max<int64_t>(queries * a.group(), 1)); };
  const int64_t longest = !a.q_starts ? 1 : std::min(a.max_q_len ? a.max_q_len : a.tokens(), a.tokens());
  const bool decodes = longest <= kMostDecoded;
  if (decodes || a.tokens() == a.requests() * longest) {
    return {{decodes, {1, kAllQueries}, rows(longest)}};
  }
  // A CTA group's spare tiles would idle, so a batch that may be mixed is given few, unless its mean suggests drafts.
  const int64_t mean = ceil_div(a.tokens(), std::max<int64_t>(a.requests(), 1));
  const int64_t drafts = !a.max_q_len && mean <= kMostDecoded ? mean : 1;
  const int few = static_cast<int>(clamp<int64_t>(32 / rows(1), drafts, kMostDecoded));
  return {{false, {few + 1, kAllQueries}, rows(a.max_q_len ? longest : std::max<int64_t>(mean, few + 1))},
          {true, {1, few + 1}, rows(few)}};
}

Schedule schedule_of(const Attention& a, const Pass& pass, const KernelConfig& config) {
  Schedule s{.pass = pass,
             .config = config,
             .requests = static_cast<int>(a.requests() + (a.q_starts ? Requests::kSpare : 0)),
             .group = Divisor(a.group()),
             .kv_heads = Divisor(a.kv_heads()),
             .fixed_splits = FixedSplits(a.split_len)};
  const int64_t slots =
      !pass.balanced ? queue(s, a) : (config.order == Order::free ? balance(s, a) : deal_fixed_splits(s, a));
  if (s.blocks > kMaxPositions || slots * config.rows * round_up(a.value_dim(), 16) >> 34) {
    fail(Error::Kind::unsupported, "attention: the batch has ", s.blocks, " work tiles, which is too many");
  }
  s.partials.slots = static_cast<int>(slots);
  s.partials.slot_rows = static_cast<int>(std::min<int64_t>(config.rows, most_rows(a)));
  s.workspace_bytes =
      lay_out(s, a, a.workspace.data, pass.balanced ? 0 : s.blocks, slots, slots * s.partials.slot_rows);
  if (pass.balanced && (s.first_stride == 1 || config.order == Order::fixed)) {
    s.prefix_sums = nullptr;
  } else if (pass.balanced && a.plan) {
    s.prefix_sums = data_of<const int64_t>(a.plan);
  }
  return s;
}

int64_t workspace_bytes(const Attention& a, const DeviceInfo& device) {
  if (!device.sms || !a.tokens()) return unquantized_bytes(a);
  const int64_t slots = 4 * device.sms * kSmBlocks, rows = std::min(2 * device.sms * sm_rows(a), slots * most_rows(a));
  Schedule unused{};
  return lay_out(unused, a, nullptr, std::max(slots, most_tiles(a, kLeastRows)), slots, rows) + unquantized_bytes(a);
}

}  // namespace wootz
