#pragma once

#include "wootz/quantize.h"

namespace wootz {

inline constexpr int kMaxRanks = 8;

/// Ranks that can write to each other's memory. The caller allocates and maps it, and starts the ranks.
///
/// All of them make the same calls in the same order, each on one stream at a time.
struct Peers {
  int64_t rank = 0;
  int64_t ranks = 0;
  int64_t bytes = 0;  ///< Of each buffer, from `peer_buffer_size`.
  /// Up to this size of a message, every rank gets all parts. Larger ones are summed by shares, which takes two hops.
  /// If negative, it is where those are equally fast on NVLink.
  int64_t one_shot_bytes = -1;
  /// A rank that waits so long fails all the ranks. Their results are NaN from then on, until the buffers are refilled.
  int64_t timeout_ms = 60'000;
  /// Optional host memory that the device can write, and that starts as 0. A failure sets it, and later calls throw.
  int32_t* failed = nullptr;
  void* multicast = nullptr;  ///< Optional: an address whose stores reach all the buffers.
  /// Each rank's, as this one has mapped it, aligned to 128 bytes. All are full of 0xFF before any rank's first call.
  void* buffers[kMaxRanks] = {};
};

/// What each rank needs for messages of up to `message_bytes`, with rows rounded up to multiples of 128 * `ranks`.
WOOTZ_API int64_t peer_buffer_size(int64_t message_bytes);

struct AllReduceArgs {
  Peers peers;
  Tensor sum;       ///< [tokens, width], which may be `x` or `residual`.
  Tensor x;         ///< [tokens, width]: float32, float16 or bfloat16. This rank's part.
  Tensor residual;  ///< Optional [tokens, width].
  Tensor out;       ///< Optional. It gets `sum`, normalised or quantised or both. Unless quantised, it may be `sum`.
  int64_t normalize = 0;
  Tensor weight;  ///< Optional [width], of the norm.
  double eps = 1e-6;
  Quantizer quantizer;
  double offset = 0;  ///< Added to `weight`, as in `rms_norm`.
};

/// sum = residual + all the ranks' x, which are added in float32 in the order of ranks, and rounded before the residual
/// is added. Every rank gets the same bits.
WOOTZ_API void all_reduce(Context& context, const AllReduceArgs& args);

}  // namespace wootz
