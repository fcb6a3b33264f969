#include "ops/attention/plan.h"

namespace wootz {
namespace {

/// Keys are split until there are so many blocks, which keeps enough loads in flight to fill the memory bus.
int64_t wanted_blocks(const DeviceInfo& device) { return 4 * device.sms; }

int64_t most_splits(const AttentionArgs& args) {
  constexpr int64_t kWorthMerging = 64;
  const int64_t keys = std::max<int64_t>(max_keys(args), 1);
  return args.split_len ? ceil_div(keys, args.split_len) : std::min(ceil_div(keys, kTileKeys), kWorthMerging);
}

}  // namespace

AttentionPlan plan_attention(const AttentionArgs& args, const DeviceInfo& device) {
  const int64_t tokens = args.q.shape[0], requests = args.kv_lens.shape[0], kv_heads = args.k_cache.shape[2];
  const int64_t group = args.q.shape[1] / kv_heads;
  const int64_t typical = args.max_q_len ? args.max_q_len : ceil_div(tokens, std::max<int64_t>(requests, 1));
  const int rows = (args.q_starts ? std::min(typical, tokens) : 1) * group <= kFewRows ? kFewRows : kManyRows;
  const int64_t tiles = args.q_starts ? tokens * group / rows + requests + 1 : requests * ceil_div(group, rows);
  const int64_t most = most_splits(args);
  const int64_t splits = args.split_len ? most : clamp<int64_t>(wanted_blocks(device) / (tiles * kv_heads), 1, most);
  return {rows, tiles, static_cast<int>(splits)};
}

int64_t most_partial_rows(const AttentionArgs& args, const DeviceInfo& device) {
  const int64_t splits = most_splits(args), rows = splits > 1 ? splits * args.q.shape[0] * args.q.shape[1] : 0;
  return args.split_len ? rows : std::min(rows, wanted_blocks(device) * kManyRows);
}

}  // namespace wootz
