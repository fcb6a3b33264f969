#pragma once

#include "wootz/quantize.h"

namespace wootz {

/// Each key head serves a group of value heads. Tensors that have a value for each of those give a group its own row,
/// so that all the inputs can be views of one projection, however its columns are ordered.
struct DeltaRuleArgs {
  /// [tokens, value_heads * value_dim], or as `quantizer` says. A token of no request, or of padding, has o = 0.
  Tensor out;
  Tensor q;  ///< [tokens, key_heads, key_dim], key_dim <= 128: float16 or bfloat16; on the CPU, float32 too.
  Tensor k;  ///< Likewise.
  Tensor v;  ///< [tokens, key_heads, group * value_dim], value_dim <= 128.
  Tensor a;  ///< [tokens, key_heads, group], in float32 or the dtype of `q`: the logarithms of the decays.
  Tensor b;  ///< Likewise: beta.

  /// [slots, value_heads, value_dim, key_dim], in float32 or the dtype of `q`. Each is the transpose of S.
  Tensor states;
  /// [batch, columns] int32. A request resumes from its first slot, and leaves its state there. With a negative one it
  /// is padding. A GPU takes one past the last for padding too, and the CPU throws.
  Tensor slots;
  /// [batch] int32: each request's tokens so far, with these. If these are all, it starts from zeros and its slot may
  /// hold anything. If they are more, it is padding.
  Tensor lengths;
  Tensor q_starts;        ///< Optional [batch + 1] int32, rising. By default each request has one token.
  int64_t max_q_len = 0;  ///< The most tokens of one request, if known. It only affects speed.
  Tensor workspace;       ///< uint8 [workspace_size], aligned to 16 bytes. It may hold anything.

  /// Optional [batch] int32. Where it is positive, the request checks drafts. So many tokens of its last call stand, so
  /// it resumes from that column of `slots`, counted from 1. It leaves the state after each token in a column.
  Tensor accepted;
  /// Optional [batch, 2] int32: a count of a request's tokens in this call, or 0, and a further slot. That gets the
  /// states after so many, from which another request can resume.
  Tensor checkpoints;

  /// Optional [channels, taps], taps <= 4, for all of q, then k, then v. They first go through that causal convolution
  /// and SiLU, and each head of q and k is then divided by sqrt(its sum of squares + 1e-6).
  Tensor conv_weight;
  /// With that: [slots, rows, channels], the last inputs. It needs taps - 1 rows, and with `accepted` columns - 1 more.
  Tensor conv_states;

  /// Both or neither: [value_heads] float32. A decay's logarithm is then -exp(a_log) * softplus(a + dt_bias), and beta
  /// is sigmoid(b).
  Tensor a_log, dt_bias;

  /// Both or neither: shaped as `v`, and [value_dim]. Each head of o is rounded, normalised and multiplied by silu(z).
  Tensor z, norm_weight;
  double eps = 1e-6;
  Quantizer quantizer;  ///< Only with `z`.
};

/// The bytes of workspace that these arguments need, and any that differ only in having fewer tokens or requests.
WOOTZ_API int64_t workspace_size(const Context& context, const DeltaRuleArgs& args);

/// The gated delta rule. For each value head, token by token:
///   S = decay * S;  S += k (beta * (v - S^T k))^T;  o = S^T q / sqrt(key_dim)
WOOTZ_API void delta_rule(Context& context, const DeltaRuleArgs& args);

}  // namespace wootz
