// Every op, from several threads at once and with wild indices. Each tensor is an allocation, for the sanitizers.

#include <algorithm>
#include <deque>
#include <future>
#include <latch>
#include <random>

#include "support.h"

namespace wootz::test {
namespace {

using Bytes = std::vector<uint8_t>;
using Shape = std::initializer_list<int64_t>;

class Workload {
 public:
  explicit Workload(int seed) : random_(seed), tokens_(seed % 7), width_(8 + 21 * (seed % 9)) {}

  /// Gives the contents of all its tensors.
  std::deque<Bytes> run() {
    pointwise(), products(), experts();
    for (const bool wild : {false, true}) attend(wild), attend_latent(wild), recur(wild), penalize_logits(wild);
    return std::move(memory_);
  }

 private:
  Tensor empty(DType dtype, Shape shape) {
    Tensor made = Tensor::dense(nullptr, dtype, Device::cpu(), shape);
    made.data = memory_.emplace_back(made.elements() * size_of(dtype)).data();
    return made;
  }

  template <class T, class Next>
  Tensor full(DType dtype, Shape shape, Next next) {
    const Tensor made = empty(dtype, shape);
    std::generate_n(static_cast<T*>(made.data), made.elements(), next);
    return made;
  }

  Tensor reals(Shape shape) {
    return full<float>(DType::float32, shape, [&] { return static_cast<float>(random_() % 201) / 100 - 1; });
  }

  /// Most are below `count`.
  Tensor indices(Shape shape, int32_t count) {
    const int32_t wild[] = {-1, count, INT32_MIN, INT32_MAX};
    return full<int32_t>(DType::int32, shape,
                         [&] { return random_() % 4 ? static_cast<int32_t>(random_() % count) : wild[random_() % 4]; });
  }

  /// For indices that the CPU refuses if they are `wild`. Others rise.
  Tensor checked_indices(Shape shape, int32_t count, bool wild) {
    if (wild) return indices(shape, count);
    const Tensor made = full<int32_t>(DType::int32, shape, [&] { return static_cast<int32_t>(random_() % count); });
    std::sort(static_cast<int32_t*>(made.data), static_cast<int32_t*>(made.data) + made.elements());
    return made;
  }

  template <class Args>
  void run_or_refuse(bool wild, void (*op)(Context&, const Args&), const Args& args) {
    const std::string error = error_of([&] { op(context_, args); });
    EXPECT_TRUE(error == "no error" || (wild && error.find(", expected ") != std::string::npos)) << error;
  }

  Tensor rows() { return reals({tokens_, width_}); }

  template <class Args>
  const Args& with_workspace(Args&& args) {
    args.workspace = empty(DType::uint8, {workspace_size(context_, args)});
    return args;
  }

  void pointwise() {
    activate(context_, {.out = rows(), .x = reals({tokens_, 2 * width_})});
    const Quantizer fp8{.format = Quantization::fp8_token, .scales = reals({tokens_, 1})};
    const Tensor codes = empty(DType::float8_e4m3, {tokens_, width_});
    rms_norm(context_, {.out = codes, .x = rows(), .weight = reals({width_}), .residual = rows(), .quantizer = fp8});
    gate(context_, {.out = rows(), .x = rows(), .gates = reals({tokens_, 1, width_}), .weight = reals({width_})});
    permute_columns(context_, {.out = rows(), .x = reals({tokens_, 5}), .columns = indices({width_}, 5)});
    sample(context_, {.out = empty(DType::int64, {tokens_}),
                      .logits = rows(),
                      .temperature = {1},
                      .top_k = {.rows = indices({tokens_}, 9)},
                      .top_p = {0.9}});
  }

  void penalize_logits(bool wild) {
    run_or_refuse(wild, penalize,
                  {.logits = rows(),
                   .history = indices({tokens_, 9}, 8),
                   .lengths = checked_indices({tokens_}, 10, wild),
                   .prompt_lengths = checked_indices({tokens_}, 10, wild),
                   .repetition_penalty = {1.5},
                   .presence_penalty = {.rows = reals({tokens_})},
                   .frequency_penalty = {0.5}});
  }

  void products() {
    const int64_t n = 38, groups = (width_ + 15) / 16;
    const WeightSpec spec{.format = WeightFormat::nvfp4, .n = n, .k = width_};
    const Tensor weight = reals({n, width_}), scale = reals({1, 1}), packed = empty(DType::uint8, {packed_size(spec)});
    const Tensor codes = empty(DType::uint8, {n, 8 * groups}), scales = empty(DType::float8_e4m3, {n, groups});
    tensor_scale(context_, {.out = scale, .x = weight, .range = 6 * 448});
    quantize(context_, {.out = codes, .x = weight, .quantizer = {Quantization::nvfp4, scales, scale}});
    widen_nvfp4(context_, {.out = reals({n, width_}), .codes = codes, .scales = scales});
    pack(context_, {.out = packed, .spec = spec, .codes = codes, .scales = scales, .row_scales = reals({n})});
    dequantize(context_, {.out = reals({n, width_}), .weight = packed, .spec = spec});

    const Tensor x = rows(), y = reals({tokens_, n});
    linear(context_, {.out = y, .x = x, .weight = packed, .spec = spec, .bias = reals({n}), .residual = y});
    const LoraSlice slice{.a = reals({3, 5, width_}), .b = reals({3, n, 5})};
    const Tensor ids = indices({tokens_}, 3);
    lora(context_, with_workspace(LoraArgs{.y = y, .x = x, .slices = &slice, .slice_count = 1, .ids = ids}));
  }

  void experts() {
    route(context_, {.weights = reals({tokens_, 2}), .ids = indices({tokens_, 2}, 1), .logits = rows()});
    moe(context_, with_workspace(MoeArgs{.out = rows(),
                                         .x = rows(),
                                         .weights = reals({tokens_, 2}),
                                         .ids = indices({tokens_, 2}, 6),
                                         .gate_up = {reals({4, 26, width_}), {WeightFormat::dense, 26, width_, 1}},
                                         .down = {reals({4, width_, 13}), {WeightFormat::dense, width_, 13}},
                                         .expert_map = indices({6}, 4)}));
  }

  void attend(bool wild) {
    const Tensor q = reals({tokens_, 4, 10}), k_cache = reals({5, 4, 2, 10}), v_cache = reals({5, 4, 2, 10});
    const Tensor pages = checked_indices({3, 2}, 5, wild), lengths = checked_indices({3}, 8, wild);
    const Tensor starts = checked_indices({4}, static_cast<int32_t>(tokens_) + 1, wild);
    run_or_refuse(wild, rope,
                  {.positions = checked_indices({tokens_}, 9, wild),
                   .q = q,
                   .k = reals({tokens_, 2, 10}),
                   .cos_sin = reals({9, 6}),
                   .v = reals({tokens_, 2, 10}),
                   .k_cache = k_cache,
                   .v_cache = v_cache,
                   .slots = indices({tokens_}, 20)});
    const Tensor plan = empty(DType::int64, {4}), out = reals({tokens_, 4, 10}), lse = reals({4, tokens_});
    attention_plan(context_, {.plan = plan, .kv_lens = lengths, .q_starts = starts});
    run_or_refuse(wild, attention,
                  with_workspace(AttentionArgs{.out = out,
                                               .lse = lse,
                                               .q = q,
                                               .k_cache = k_cache,
                                               .v_cache = v_cache,
                                               .page_table = pages,
                                               .kv_lens = lengths,
                                               .q_starts = starts,
                                               .scale = 0.3,
                                               .plan = plan}));
    merge_attn_states(context_, {.out = out, .a = out, .a_lse = lse, .b = q, .b_lse = reals({4, tokens_})});
    gather_cache(context_, {.out = reals({tokens_, 2, 10}),
                            .cache = k_cache,
                            .page_table = pages,
                            .starts = starts,
                            .offsets = indices({3}, 4)});
  }

  void attend_latent(bool wild) {
    const Tensor q_rope = reals({tokens_, 3, 4}), cache = reals({5, 4, 14});
    run_or_refuse(wild, mla_rope,
                  {.positions = checked_indices({tokens_}, 9, wild),
                   .q_rope = q_rope,
                   .latent = reals({tokens_, 10}),
                   .k_rope = reals({tokens_, 4}),
                   .cos_sin = reals({9, 4}),
                   .cache = cache,
                   .slots = indices({tokens_}, 20)});
    run_or_refuse(wild, mla_attention,
                  with_workspace(MlaAttentionArgs{.out = reals({tokens_, 3, 10}),
                                                  .q = reals({tokens_, 3, 10}),
                                                  .q_rope = q_rope,
                                                  .cache = cache,
                                                  .page_table = checked_indices({tokens_, 2}, 5, wild),
                                                  .kv_lens = checked_indices({tokens_}, 8, wild),
                                                  .scale = 0.3}));
  }

  void recur(bool wild) {
    const Tensor q = reals({tokens_, 2, 6}), v = reals({tokens_, 2, 15}), gates = reals({tokens_, 2, 3});
    run_or_refuse(
        wild, delta_rule,
        with_workspace(DeltaRuleArgs{.out = reals({tokens_, 30}),
                                     .q = q,
                                     .k = q,
                                     .v = v,
                                     .a = gates,
                                     .b = gates,
                                     .states = reals({7, 6, 5, 6}),
                                     .slots = checked_indices({3, 7}, 7, wild),
                                     .lengths = indices({3}, 12),
                                     .q_starts = checked_indices({4}, static_cast<int32_t>(tokens_) + 1, wild),
                                     .accepted = checked_indices({3}, 3, wild),
                                     .checkpoints = wild ? indices({3, 2}, 7) : Tensor{},
                                     .conv_weight = reals({54, 4}),
                                     .conv_states = reals({7, 9, 54}),
                                     .z = v,
                                     .norm_weight = reals({5})}));
  }

  Context context_;
  std::mt19937 random_;
  int64_t tokens_, width_;
  std::deque<Bytes> memory_;
};

TEST(Threads, GiveTheBitsOfOne) {
  constexpr int kThreads = 4, kRounds = 16;
  const auto rounds = [](int thread) {
    std::vector<std::deque<Bytes>> results(kRounds);
    for (int round = 0; round < kRounds; ++round) results[round] = Workload(thread * kRounds + round).run();
    return results;
  };
  std::latch start(kThreads);
  std::future<std::vector<std::deque<Bytes>>> together[kThreads];
  for (int thread = 0; thread < kThreads; ++thread) {
    together[thread] = std::async(std::launch::async, [&, thread] { return start.arrive_and_wait(), rounds(thread); });
  }
  for (const auto& future : together) future.wait();
  for (int thread = 0; thread < kThreads; ++thread) EXPECT_TRUE(together[thread].get() == rounds(thread)) << thread;
}

}  // namespace
}  // namespace wootz::test
