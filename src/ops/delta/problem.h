// A delta rule as its kernels see it: which slots a request uses, its gates, and its convolution's inputs.
#pragma once

#include "core/paging.h"
#include "wootz/delta.h"

namespace wootz::delta {

inline constexpr int kMaxDim = 128, kMaxTaps = 4;
inline constexpr float kUnitEps = 1e-6f;  ///< Of the norms that make unit vectors of q and k.

/// Up to so many tokens, a request goes through the recurrence one by one.
inline constexpr int kMostRecurrent = 16;

struct Request {
  int index;
  Range tokens;
  int slot, source;  ///< Its own, and the one that it resumes from. The first is negative for padding.
  int accepted;      ///< 0 unless it checks drafts.
  bool fresh;
  int checkpoint, checkpoint_slot;  ///< The first is 0 if it has none.

  WOOTZ_INLINE bool is_padding() const { return slot < 0; }
  WOOTZ_INLINE bool is_chunked() const { return slot >= 0 && accepted == 0 && tokens.size() > kMostRecurrent; }
};

/// All that is read from the caller's indices is bounded here.
class Batch : public Requests {
 public:
  explicit Batch(const DeltaRuleArgs& args)
      : Requests(args.q_starts, args.lengths.shape[0], args.q.shape[0]),
        slots_(args.slots),
        checkpoints_(args.checkpoints),
        lengths_(data_of<const int32_t>(args.lengths)),
        accepted_(data_of<const int32_t>(args.accepted)),
        columns_(position_count(args.slots.shape[1])),
        slot_count_(position_count(args.states.shape[0])) {}

  /// The spare requests are padding.
  WOOTZ_INLINE Request request(int index) const {
    const bool real = index < count(), has_checkpoint = real && checkpoints_;
    const int length = load_if(real, lengths_ + index, 0), first = load_if(real, slots_.row(index), -1);
    const int accepted = load_if(real && accepted_, accepted_ + index, 0);
    const int checkpoint = load_if(has_checkpoint, checkpoints_.row(index), 0);
    const int checkpoint_slot = load_if(has_checkpoint, checkpoints_.row(index) + 1, -1);

    Request r{.index = index, .tokens = tokens(index), .accepted = bounded(accepted, columns_)};
    const int size = r.tokens.size();
    r.source = load_if(r.accepted > 1, slots_.row(index) + r.accepted - 1, first);
    r.slot = size > 0 && length >= size && exists(first) && exists(r.source) ? first : -1;
    r.fresh = length == size;
    r.checkpoint = checkpoint > 0 && checkpoint <= size && exists(checkpoint_slot) ? checkpoint : 0;
    r.checkpoint_slot = checkpoint_slot;
    return r;
  }

  /// The slot that a request seems to resume from, or -1. It may be asked before the indices have been written, so it
  /// leaves nothing in L1, and is good only for prefetching.
  WOOTZ_INLINE int likely_slot(int index) const {
    const int slot = index < count() && !accepted_ ? *static_cast<const volatile int32_t*>(slots_.row(index)) : -1;
    return exists(slot) ? slot : -1;
  }

  /// Calls `visit(slot)` for each that is to get the state after so many of the request's tokens.
  template <class Visit>
  WOOTZ_INLINE void for_slots_after(const Request& r, int count, Visit visit) const {
    int own = !r.accepted && count == r.tokens.size() ? r.slot : -1;
    if (r.accepted && count <= columns_) own = slots_.row(r.index)[count - 1];
#pragma unroll 1
    for (int i = count == r.checkpoint; i >= 0; --i) {
      if (const int slot = i ? r.checkpoint_slot : own; exists(slot)) visit(slot);
    }
  }

 private:
  WOOTZ_INLINE bool exists(int slot) const { return slot >= 0 && slot < slot_count_; }

  View<const int32_t> slots_, checkpoints_;
  const int32_t *lengths_, *accepted_;
  int columns_, slot_count_;
};

struct Heads {
  int key_heads, group, key_dim, value_dim;

  explicit Heads(const DeltaRuleArgs& args)
      : key_heads(static_cast<int>(args.q.shape[1])),
        group(static_cast<int>(args.a.shape[2])),
        key_dim(static_cast<int>(args.q.shape[2])),
        value_dim(static_cast<int>(args.states.shape[2])) {}

  WOOTZ_INLINE int value_heads() const { return key_heads * group; }
  WOOTZ_INLINE int width() const { return value_heads() * value_dim; }
  WOOTZ_INLINE int channels() const { return 2 * key_heads * key_dim + width(); }
};

/// The gates of a token and a value head, from a and b.
template <class T>
class Gates {
 public:
  /// Their bits, which a kernel need not wait for until it asks for their meaning.
  struct Raw {
    uint32_t a, b;
  };

  /// A head's constants.
  struct Rates {
    float log, bias;
  };

  explicit Gates(const DeltaRuleArgs& args)
      : a_(bytes_of(args.a)),
        b_(bytes_of(args.b)),
        a_log_(data_of<const float>(args.a_log)),
        dt_bias_(data_of<const float>(args.dt_bias)),
        wide_(args.a.dtype == DType::float32) {}

  /// Where a float32 `a` lies, or `b`.
  WOOTZ_INLINE const char* address(bool of_b, int token, int key_head, int member) const {
    return (of_b ? b_ : a_).row(token, key_head) + member * sizeof(float);
  }

  WOOTZ_INLINE Raw load(int token, int key_head, int member) const {
    auto as = [&]<class Bits>(Bits) {
      auto of = [&](const View<const char, 3>& x) {
        return reinterpret_cast<const Bits*>(x.row(token, key_head))[member];
      };
      return Raw{of(a_), of(b_)};
    };
    return wide_ ? as(uint32_t{}) : as(uint16_t{});
  }

  /// Calls `visit` with where they are.
  template <class Visit>
  WOOTZ_INLINE void for_rates(int value_head, Visit visit) const {
    if (a_log_) visit(a_log_ + value_head), visit(dt_bias_ + value_head);
  }

  WOOTZ_INLINE Rates rates(int value_head) const {
    return a_log_ ? Rates{a_log_[value_head], dt_bias_[value_head]} : Rates{};
  }

  WOOTZ_INLINE float log_decay(Raw raw, Rates rates) const {
    const float x = value_of(raw.a) + rates.bias;
    return a_log_ ? -expf(rates.log) * (x > 20 ? x : log1pf(expf(x))) : x;
  }

  WOOTZ_INLINE float beta(Raw raw) const { return a_log_ ? 1 / (1 + expf(-value_of(raw.b))) : value_of(raw.b); }

 private:
  WOOTZ_INLINE float value_of(uint32_t bits) const {
    if constexpr (sizeof(T) == 2) {
      if (!wide_) return float(bit_cast<T>(static_cast<uint16_t>(bits)));
    }
    return bit_cast<float>(bits);
  }

  View<const char, 3> a_, b_;
  const float *a_log_, *dt_bias_;
  bool wide_;
};

/// A column of a key head's q, k or v. The last has those of all its group.
struct Column {
  enum Kind { q, k, v };
  int kind, key_head, column;
};

/// q, k and v, with the convolution's weights and states.
template <class T>
struct Inputs {
  View<const T, 3> kinds[3];
  View<const T> weight;
  View<T, 3> histories;
  Heads heads;
  int taps, rows;  ///< Without a convolution, 1 and 0.

  explicit Inputs(const DeltaRuleArgs& args)
      : kinds{args.q, args.k, args.v},
        weight(args.conv_weight),
        histories(args.conv_states),
        heads(args),
        taps(args.conv_weight ? static_cast<int>(args.conv_weight.shape[1]) : 1),
        rows(position_count(args.conv_states.shape[1])) {}

  WOOTZ_INLINE int channel_of(Column c) const {
    const int pitch = c.kind == Column::v ? heads.group * heads.value_dim : heads.key_dim;
    return c.kind * heads.key_heads * heads.key_dim + c.key_head * pitch + c.column;
  }

  /// Of kMaxTaps, whose last is on the token itself.
  WOOTZ_INLINE T tap(int channel, int i) const {
    return i >= kMaxTaps - taps ? weight.row(channel)[i - (kMaxTaps - taps)] : T{};
  }
};

/// Whether the inputs can move in aligned vectors of `count` values, and the taps of so many channels too.
inline bool inputs_in_vectors(const DeltaRuleArgs& args, int count) {
  const Heads heads(args);
  const Tensor& weight = args.conv_weight;
  return (heads.key_dim | heads.value_dim) % count == 0 &&
         rows_aligned(2 * count, args.q, args.k, args.v, args.conv_states) &&
         (!weight || (weight.shape[1] == kMaxTaps && weight.strides[0] == kMaxTaps &&
                      reinterpret_cast<uintptr_t>(weight.data) % 16 == 0));
}

/// A request's inputs from one channel on. Tokens before its first are in its slot.
template <class T>
class History {
 public:
  WOOTZ_INLINE History(const Inputs<T>& inputs, const Request& request, Column column)
      : channel(inputs.channel_of(column)),
        in_(inputs),
        r_(request),
        x_(in_.kinds[column.kind].row(r_.tokens.begin, column.key_head) + column.column),
        past_(in_.histories.row(r_.slot, std::max(r_.accepted - 1, 0) + kept()) + channel),
        stride_(in_.kinds[column.kind].strides[0]),
        past_stride_(in_.histories.strides[1]),
        earliest_(r_.fresh ? 0 : -kept()) {}

  const int channel;

  WOOTZ_INLINE const T* own(int token) const { return x_ + token * stride_; }

  /// Null stands for zeros.
  WOOTZ_INLINE const T* operator[](int token) const {
    const T* from = (token < 0 ? past_ : x_) + token * (token < 0 ? past_stride_ : stride_);
    return token < earliest_ ? nullptr : from;
  }

  /// Once nothing else will read the slot, calls `store(to, load(from))` for its new rows. They only ever move towards
  /// the first. With drafts it keeps what any of them may come to need.
  template <class Load, class Store>
  WOOTZ_INLINE void save(Load load, Store store) const {
    constexpr int kAtOnce = kMaxTaps - 1;
#pragma unroll 1
    for (int i = r_.checkpoint > 0; i >= 0 && kept() > 0; --i) {
      const int last = i ? r_.checkpoint : r_.tokens.size(), first = (r_.accepted && !i ? 1 : last) - kept();
      const int end = std::min(last, first + in_.rows);
      T* to = in_.histories.row(i ? r_.checkpoint_slot : r_.slot, 0) + channel;
#pragma unroll 1
      for (int token = first; token < end; token += kAtOnce) {
        decltype(load(x_)) rows[kAtOnce];
        for (int j = 0; j < kAtOnce; ++j) rows[j] = load(token + j < end ? (*this)[token + j] : nullptr);
        for (int j = 0; j < kAtOnce && token + j < end; ++j, to += past_stride_) store(to, rows[j]);
      }
    }
  }

 private:
  WOOTZ_INLINE int kept() const { return in_.taps - 1; }

  const Inputs<T>& in_;
  const Request& r_;
  const T *x_, *past_;
  int64_t stride_, past_stride_;
  int earliest_;
};

/// Calls `body.operator()<State>()`, for states that are in T or in float32.
template <class T, class Body>
void with_state_type(const DeltaRuleArgs& args, Body&& body) {
  if (args.states.dtype == DType::float32) return body.template operator()<float>();
  body.template operator()<T>();
}

}  // namespace wootz::delta
