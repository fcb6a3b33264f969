// How attention is divided, for cards that need not be present.

#include "attention/schedule.h"
#include "support.h"

namespace wootz::test {
namespace {

Tensor shaped(std::initializer_list<int64_t> shape) { return Tensor::dense(nullptr, DType::float16, {}, shape); }

/// Each request has `queries`, or one and no `q_starts` if that is 0.
Attention batch_of(int64_t requests, int64_t queries, int64_t heads = 32) {
  const AttentionArgs args{.q = shaped({requests * std::max<int64_t>(queries, 1), heads, 128}),
                           .k_cache = shaped({9999, 16, 8, 128}),
                           .v_cache = shaped({9999, 16, 8, 128}),
                           .page_table = shaped({requests, 512}),
                           .kv_lens = shaped({requests}),
                           .q_starts = queries ? shaped({requests + 1}) : Tensor{}};
  Attention a(args);
  a.k_cache = args.k_cache, a.v_cache = args.v_cache;
  return a;
}

TEST(Passes, TakeEveryRequestOnce) {
  for (const int64_t queries : {0, 1, 3, 8, 9, 700}) {
    for (const int64_t hint : {0, 1, 8, 9, 700}) {
      Attention a = batch_of(5, queries);
      a.max_q_len = hint;
      for (const int own : {1, 2, 8, 9, 3500}) {
        const auto takes = [&](const Pass& pass) { return pass.queries.contains(own); };
        EXPECT_EQ(std::ranges::count_if(passes_of(a), takes), 1);
      }
    }
  }
}

TEST(FixedSplits, CoverTheKeysInWholeSteps) {
  for (const FixedSplits fixed_splits : {FixedSplits(), FixedSplits(192)}) {
    for (int split = 0; split < 200; ++split) {
      const int first = fixed_splits.first_key(split), end = fixed_splits.first_key(split + 1);
      EXPECT_TRUE(first < end && first % kSplitKeys == 0 && fixed_splits.of(first) == split &&
                  fixed_splits.of(end - 1) == split)
          << split;
    }
  }
  EXPECT_EQ(FixedSplits().of(131071), 127);
}

void check_fit(const Attention& a, const DeviceInfo& device, int64_t bytes) {
  for (const Pass& pass : passes_of(a)) {
    for (const int rows : {16, 32, 64, 128}) {
      const int blocks = static_cast<int>(device.sms) * sm_rows(a) / rows;
      const Order order = a.split_len ? Order::fixed : Order::free;
      const KernelConfig config{.rows = rows, .keys = 32, .blocks = blocks, .overhead = 1, .least = 1, .order = order};
      ASSERT_LE(schedule_of(a, pass, config).workspace_bytes, bytes);
    }
  }
}

TEST(Workspace, ServesAllSmallerBatches) {
  for (const DeviceInfo& device : all_cards()) {
    for (const int64_t heads : {8, 40, 160}) {
      for (const int64_t queries : {0, 1, 5, 300}) {
        for (const int64_t split_len : {0, 2048}) {
          Attention largest = batch_of(70, queries, heads);
          largest.split_len = split_len;
          for (int64_t requests = 1; requests <= 70; ++requests) {
            Attention a = batch_of(requests, queries, heads);
            a.split_len = split_len;
            check_fit(a, device, workspace_bytes(a, device));
            ASSERT_LE(workspace_bytes(a, device), workspace_bytes(largest, device));
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace wootz::test
