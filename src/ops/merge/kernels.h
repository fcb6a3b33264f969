// Combining two attentions of the same queries.
#pragma once

#include "core/view.h"
#include "wootz/attention.h"

namespace wootz {

void cuda_merge_states(Context& context, const MergeStatesArgs& args);

template <class T>
struct States {
  View<T, 3> out;
  View<const T, 3> a, b;
  View<float> lse;
  View<const float> a_lse, b_lse;

  explicit States(const MergeStatesArgs& args)
      : out(args.out), a(args.a), b(args.b), lse(args.lse), a_lse(args.a_lse), b_lse(args.b_lse) {}

  /// One row's.
  class Mix {
   public:
    WOOTZ_INLINE Mix(const States& states, int64_t token, int64_t head) {
      auto read = [&](const View<const float>& from) {
        const float value = from.row(head)[token];
        return value == INFINITY ? -INFINITY : value;
      };
      const float first = read(states.a_lse), second = read(states.b_lse), largest = fmaxf(first, second);
      auto weight = [&](float of) { return of == -INFINITY ? 0 : expf(of - largest); };
      const float total = weight(first) + weight(second);
      lse = largest + logf(total);
      a_ = total == 0 ? 0 : weight(first) / total, b_ = total == 0 ? 0 : weight(second) / total;
    }

    /// A side with no weight may hold anything.
    WOOTZ_INLINE T operator()(T a, T b) const {
      return T((a_ == 0 ? 0 : a_ * float(a)) + (b_ == 0 ? 0 : b_ * float(b)));
    }

    float lse;

   private:
    float a_, b_;
  };
};

}  // namespace wootz
