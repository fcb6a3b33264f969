// An attention, of either op, as its kernels see it.
#pragma once

#include "attention/options.h"
#include "wootz/attention.h"

namespace wootz {

struct Attention : AttentionOptions {
  Tensor out, lse, q, page_table, kv_lens, q_starts, plan, workspace;

  // These are left to each op.
  Tensor k_cache, v_cache, k_scale, v_scale, kv_starts, out_scale;
  Tensor q_rope;  ///< If present, the rest of each query, and values are the beginnings of keys.

  template <class Args>
  explicit Attention(const Args& args)
      : AttentionOptions(args),
        out(args.out),
        lse(args.lse),
        q(args.q),
        page_table(args.page_table),
        kv_lens(args.kv_lens),
        q_starts(args.q_starts),
        plan(args.plan),
        workspace(args.workspace) {}

  int64_t tokens() const { return q.shape[0]; }
  int64_t heads() const { return q.shape[1]; }
  int64_t requests() const { return kv_lens.shape[0]; }
  int64_t kv_heads() const { return k_cache.shape[2]; }
  int64_t group() const { return heads() / kv_heads(); }
  int64_t dim() const { return k_cache.shape[3]; }
  int64_t value_dim() const { return v_cache.shape[3]; }
  bool fp8() const { return k_cache.dtype == DType::float8_e4m3; }
  PageTable pages() const { return {k_cache, page_table, kv_starts}; }
};

/// Checks the lengths of a batch, which has `tokens` or kAny.
void check_lengths(const Check& check, const Tensor& kv_lens, const Tensor& q_starts, int64_t tokens, int64_t window);

/// Checks the inputs that both ops have, once the queries and the caches have passed.
void check_inputs(const Check& check, const Attention& a);

/// Checks what is written. False if that is nothing.
bool check_outputs(const Check& check, const Attention& a, const DeviceInfo& device);

/// Whether rows are made of aligned eights of values, as the kernels on tensor cores need.
bool in_eights(const Attention& a);

/// A request with at most so many queries is decoding, perhaps with draft tokens.
inline constexpr int kMostDecoded = 8;

/// Which queries see which keys.
class Batch : public Requests {
 public:
  explicit Batch(const Attention& a)
      : Batch(a.kv_lens, a.q_starts, a.tokens(), a.pages().capacity(), {a.window, a.causal}) {}

  explicit Batch(const AttentionPlanArgs& args)
      : Batch(args.kv_lens, args.q_starts, args.q_starts ? kMaxPositions : args.kv_lens.shape[0], kMaxPositions,
              {args.window, 1}) {}

  WOOTZ_INLINE int keys(int request) const {
    return bounded(load_if(request < count(), kv_lens_ + request, 0), capacity_);
  }

  struct Request {
    Range queries;
    int length;
  };

  WOOTZ_INLINE Request request(int index) const { return {tokens(index), keys(index)}; }

  WOOTZ_INLINE Range visible(int position, int keys) const { return mask_.visible(position, keys); }

  /// About how many keys a request reads, if it is decoding.
  WOOTZ_INLINE int decoded_keys(int request) const { return decoded_keys(tokens(request).size(), keys(request)); }
  WOOTZ_INLINE int decoded_keys(int queries, int keys) const {
    return static_cast<unsigned>(queries - 1) < kMostDecoded ? std::min(keys, mask_.window) : 0;
  }

 private:
  Batch(const Tensor& kv_lens, const Tensor& q_starts, int64_t tokens, int capacity, Mask mask)
      : Requests(q_starts, kv_lens.shape[0], tokens),
        kv_lens_(data_of<const int32_t>(kv_lens)),
        capacity_(capacity),
        mask_(mask) {}

  const int32_t* kv_lens_;
  int capacity_;
  Mask mask_;
};

/// The queries, whose rows may lie in two tensors.
template <class T>
struct Queries {
  View<const T, 3> first, rest;
  int first_dim, dim;

  explicit Queries(const Attention& a)
      : first(a.q), rest(a.q_rope), first_dim(static_cast<int>(a.q.shape[2])), dim(static_cast<int>(a.dim())) {}

  WOOTZ_INLINE const T* at(int token, int head, int column) const {
    return column < first_dim ? first.row(token, head) + column : rest.row(token, head) + (column - first_dim);
  }
};

// A tensor's rows by 32-bit index, which lanes can work out and pass on in a few instructions.

class Rows {
 public:
  static constexpr uint32_t kNone = UINT32_MAX;

  /// An index counts the largest power of two that divides all strides.
  explicit Rows(const Tensor& tensor)
      : bytes(tensor ? static_cast<int>(tensor.shape[tensor.dims - 1] * size_of(tensor.dtype)) : 0),
        halves(bytes % 16 || !rows_aligned(16, tensor)),
        data_(data_of<const char>(tensor)) {
    const Tensor t = bytes_of(tensor);
    int64_t all = int64_t{1} << 30, last = 0;
    for (int d = 0; d + 1 < t.dims; ++d) all |= t.shape[d] > 1 ? t.strides[d] : 0;
    unit_ = static_cast<uint32_t>(all & -all);
    for (int d = 0; d + 1 < t.dims; ++d) {
      if (t.shape[d] <= 1) continue;
      strides_[d] = static_cast<uint32_t>(t.strides[d] / unit_);
      last += (t.shape[d] - 1) * (t.strides[d] / unit_);
    }
    indexed = all > 0 && last < kNone;
  }

  WOOTZ_INLINE uint32_t index(int i, int j, int k = 0) const {
    return i * strides_[0] + j * strides_[1] + k * strides_[2];
  }

  /// Of a cache.
  WOOTZ_INLINE uint32_t index(Slot slot, int head) const {
    return slot.page < 0 ? kNone : index(slot.page, slot.offset, head);
  }

  /// The same rows, less their first bytes.
  WOOTZ_INLINE Rows from_byte(int byte) const {
    Rows rest = *this;
    return rest.data_ += byte, rest.bytes -= byte, rest;
  }

  WOOTZ_INLINE const char* at(uint32_t index, int byte = 0) const { return data_ + byte + uint64_t{index} * unit_; }

  int bytes;     ///< Of a row.
  bool halves;   ///< Whether rows are made of aligned eights of bytes only, as FP8 may be.
  bool indexed;  ///< Whether every row has an index.

 private:
  const char* data_;
  uint32_t unit_, strides_[3] = {};
};

}  // namespace wootz
