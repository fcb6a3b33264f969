#include <vector>

#include "core/check.h"
#include "core/parallel.h"
#include "epilogue/activation.h"
#include "ops/delta/kernels.h"

namespace wootz::delta {
namespace {

/// What a GPU would take for padding, or cut short.
void check_indices(const DeltaRuleArgs& args, const Batch& batch) {
  const Check check("delta_rule", Device::cpu());
  check.rising("q_starts", args.q_starts, args.q.shape[0]);
  const int64_t slots = args.states.shape[0], columns = args.slots.shape[1];
  for (int index = 0; index < batch.count(); ++index) {
    auto expect = [&](const char* name, int64_t value, int64_t least, int64_t most) {
      check.that(value >= least && value <= most, name, " has ", value, " for request ", index, ", expected ",
                 std::max<int64_t>(least, 0), " to ", most);
    };
    const int32_t* own = View<const int32_t>(args.slots).row(index);
    const int tokens = batch.tokens(index).size();
    if (tokens == 0 || own[0] < 0 || data_of<const int32_t>(args.lengths)[index] < tokens) continue;
    const int accepted = args.accepted ? data_of<const int32_t>(args.accepted)[index] : 0;
    expect("accepted", accepted, 0, columns);
    check.that(!accepted || tokens <= columns, "slots has ", columns, " columns, expected one for each of the ", tokens,
               " tokens of request ", index);
    for (int i = 0; i < (accepted ? std::max(accepted, tokens) : 1); ++i) expect("slots", own[i], 0, slots - 1);
    if (!args.checkpoints) continue;
    const int32_t* checkpoint = View<const int32_t>(args.checkpoints).row(index);
    expect("checkpoints", checkpoint[0], 0, tokens);
    if (checkpoint[0]) expect("checkpoints", checkpoint[1], 0, slots - 1);
  }
}

/// A request's tokens in a key head's group.
template <class T, class State>
class Group {
 public:
  Group(const DeltaRuleArgs& args, const Request& request, int key_head)
      : in(args),
        heads(args),
        gates(args),
        batch(args),
        states(args.states),
        out(args.out),
        r(request),
        key_head(key_head) {}

  void run() {
    const int rows = heads.group * heads.value_dim, dim = heads.key_dim;
    const float scale = 1 / std::sqrt(static_cast<float>(dim));
    std::vector<float> q(dim), k(dim), v(rows), state(int64_t{rows} * dim);
    if (!r.fresh) for_state(r.source, state, [](const State& stored, float& own) { own = float(stored); });
    for (int i = 0; i < r.tokens.size(); ++i) {
      const int token = r.tokens.begin + i;
      mix(Column::q, i, q), mix(Column::k, i, k), mix(Column::v, i, v);
      for (int member = 0; member < heads.group; ++member) {
        const auto raw = gates.load(token, key_head, member);
        const float decay = std::exp(gates.log_decay(raw, gates.rates(key_head * heads.group + member)));
        const float beta = gates.beta(raw);
        for (int row = member * heads.value_dim; row < (member + 1) * heads.value_dim; ++row) {
          float* own = &state[int64_t{row} * dim];
          const float change = beta * (v[row] - decay * dot<8>(own, k.data(), dim));
          for (int j = 0; j < dim; ++j) own[j] = rounded<State>(decay * own[j] + change * k[j]);
          out.row(token)[key_head * rows + row] = T(dot<8>(own, q.data(), dim) * scale);
        }
      }
      batch.for_slots_after(
          r, i + 1, [&](int slot) { for_state(slot, state, [](State& stored, float own) { stored = State(own); }); });
    }
    for (const int kind : {Column::q, Column::k, Column::v}) {
      for (int column = 0; column < (kind == Column::v ? rows : dim); ++column)
        History<T>(in, r, {kind, key_head, column})
            .save([](const T* from) { return from ? *from : T{}; }, [](T* to, T value) { *to = value; });
    }
  }

 private:
  template <class Visit>
  void for_state(int slot, std::vector<float>& state, Visit visit) const {
    float* own = state.data();
    for (int row = 0; row < heads.group * heads.value_dim; ++row) {
      State* stored = states.row(slot, key_head * heads.group + row / heads.value_dim, row % heads.value_dim);
      for (int j = 0; j < heads.key_dim; ++j) visit(stored[j], *own++);
    }
  }

  void mix(int kind, int token, std::vector<float>& values) const {
    for (int column = 0; column < std::ssize(values); ++column) {
      const History<T> history(in, r, {kind, key_head, column});
      float sum = 0;
      for (int i = 0; in.weight && i < kMaxTaps; ++i) {
        if (const T* x = history[token + i + 1 - kMaxTaps]) sum += float(in.tap(history.channel, i)) * float(*x);
      }
      values[column] = in.weight ? silu(sum) : float(*history[token]);
    }
    if (!in.weight || kind == Column::v) return;
    const float scale = 1 / std::sqrt(dot<8>(values.data(), values.data(), std::ssize(values)) + kUnitEps);
    for (float& value : values) value *= scale;
  }

  const Inputs<T> in;
  const Heads heads;
  const Gates<T> gates;
  const Batch batch;
  const View<State, 4> states;
  const View<T> out;
  const Request& r;
  const int key_head;
};

}  // namespace

void cpu_recurrent(Context& context, const DeltaRuleArgs& args) {
  const Batch batch(args);
  const Heads heads(args);
  check_indices(args, batch);
  with_float_type(args.q.dtype, [&]<class T>() {
    for (int64_t token = 0; token < args.q.shape[0]; ++token)
      std::fill_n(View<T>(args.out).row(token), heads.width(), T{});
    with_state_type<T>(args, [&]<class State>() {
      const int64_t work = 3 * args.out.elements() * heads.key_dim;
      parallel_for(context, int64_t{batch.count()} * heads.key_heads, work, [&](int64_t begin, int64_t end) {
        for (int64_t item = begin; item < end; ++item) {
          const Request request = batch.request(static_cast<int>(item / heads.key_heads));
          if (!request.is_padding()) Group<T, State>(args, request, static_cast<int>(item % heads.key_heads)).run();
        }
      });
    });
  });
}

}  // namespace wootz::delta
