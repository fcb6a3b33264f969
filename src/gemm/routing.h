// A token has a slot for each of its ids, and then one for each shared expert. Slots are numbered token by token.
#pragma once

#include <algorithm>

#include "core/divisor.h"
#include "core/view.h"
#include "epilogue/activation.h"
#include "wootz/moe.h"

namespace wootz {

/// Kernels keep a table of them in shared memory.
inline constexpr int64_t kMaxExperts = 4096;

inline Gate gate_of(const MoeArgs& args) {
  return {args.activation, static_cast<float>(args.alpha), static_cast<float>(args.limit)};
}

inline int64_t experts_of(const MoeArgs& args) { return args.down.weight.shape[0]; }

inline int64_t slots_of(const MoeArgs& args) { return args.ids.shape[0] * (args.ids.shape[1] + args.shared); }

struct Routing {
  Indices ids;
  View<const float> weights;
  const int32_t* map;
  int64_t ids_stride, known_ids;
  int tokens, top_k, token_slots, slots;
  int experts, routed;
  int weighted;  ///< A token's slots whose weight is given. The shared ones have one among them.
  Divisor by_token;

  explicit Routing(const MoeArgs& args)
      : ids(args.ids),
        weights(args.weights),
        map(data_of<const int32_t>(args.expert_map)),
        ids_stride(args.ids.strides[0]),
        known_ids(args.expert_map ? args.expert_map.shape[0] : experts_of(args)),
        tokens(static_cast<int>(args.ids.shape[0])),
        top_k(static_cast<int>(args.ids.shape[1])),
        token_slots(static_cast<int>(top_k + args.shared)),
        slots(tokens * token_slots),
        experts(static_cast<int>(experts_of(args))),
        routed(static_cast<int>(experts - args.shared)),
        weighted(args.weights.shape[1] > top_k ? token_slots : top_k),
        by_token(std::max(token_slots, 1)) {}

  WOOTZ_INLINE int token_of(int slot) const { return slot / by_token; }

  /// Its place in the stack of weights, or -1.
  WOOTZ_INLINE int expert_of(int slot) const {
    const int token = token_of(slot), choice = slot - token * token_slots;
    if (choice >= top_k) return routed + choice - top_k;
    const int64_t at = token * ids_stride + choice;
    int64_t id =
        ids.wide ? load(static_cast<const int64_t*>(ids.data) + at) : load(static_cast<const int32_t*>(ids.data) + at);
    if (map) id = id >= 0 && id < known_ids ? load(map + id) : -1;
    return id >= 0 && id < routed && known_ids > 0 ? static_cast<int>(id) : -1;
  }

  WOOTZ_INLINE float weight_of(int token, int choice) const {
    return choice < weighted ? load(weights.row(token) + std::min(choice, top_k)) : 1;
  }

 private:
  /// Past L1, which only a kernel's own PDL wait is known to bring up to date.
  template <class T>
  WOOTZ_INLINE static T load(const T* from) {
#ifdef __CUDA_ARCH__
    return __ldcg(from);
#else
    return *from;
#endif
  }
};

}  // namespace wootz
