from typing import Any

from torch import Tensor

from wootz._library import call, native
from wootz._tensors import dense, expect_dims
from wootz.formats.quantize import Quantized, Quantizer, emit


def _by_group(name: str, x: Tensor, key_heads: int, *inner: str) -> Tensor:
    """As [tokens, key_heads, all the rest]."""
    if x.dim() != 3 + len(inner):
        expect_dims("delta_rule", name, x, "tokens", "value_heads", *inner)
        if not key_heads or x.shape[1] % key_heads:
            raise ValueError(f"delta_rule: {name} has {x.shape[1]} heads, expected a multiple of q's {key_heads}")
        x = x.unflatten(1, (key_heads, x.shape[1] // key_heads))
    return dense(x.flatten(2))


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    states: Tensor,
    slots: Tensor,
    lengths: Tensor,
    *,
    q_starts: Tensor | None = None,
    max_q_len: int | None = None,
    conv_weight: Tensor | None = None,
    conv_states: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    z: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    accepted: Tensor | None = None,
    checkpoints: Tensor | None = None,
    quantize: str | Quantizer | None = None,
    out: Tensor | Quantized | None = None,
) -> Any:
    """The gated delta rule, as [tokens, value_heads * value_dim]. For each value head, token by token:

        S = exp(a) * S;  S += k (b * (v - S^T k))^T;  o = S^T q / sqrt(key_dim)

    Args:
        q, k: [tokens, key_heads, key_dim], key_dim <= 128. Each head serves a group of neighbouring value heads.
        v: [tokens, value_heads, value_dim], value_dim <= 128. Here and in `a`, `b` and `z`, the heads may also be
            [key_heads, group], so that groups can lie apart.
        a, b: [tokens, value_heads], in float32 or the dtype of `q`.
        states: [slots, value_heads, value_dim, key_dim], in float32 or the dtype of `q`. Each is the transpose of S.
        slots: [batch] int32. A request resumes from its slot, and leaves its state there. With -1 it is padding, whose
            o is 0. With `accepted` it is [batch, columns].
        lengths: [batch] int32: each request's tokens so far, with these. If these are all, it starts from zeros, and
            its slot may hold anything. If they are more, it is padding.
        q_starts: [batch + 1] int32. By default each request has one token.
        max_q_len: The most tokens of one request. It only affects speed.
        conv_weight: [channels, taps], taps <= 4, for all of q, then k, then v. They first go through that causal
            convolution and SiLU, and each head of q and k is then divided by sqrt(its sum of squares + 1e-6).
        conv_states: [slots, taps - 1, channels], the last inputs. With `accepted` it needs columns - 1 rows more.
        a_log, dt_bias: [value_heads] float32. `a` becomes -exp(a_log) * softplus(a + dt_bias), and `b` sigmoid(b).
        z, norm_weight, eps: Each head of o goes through that RMS norm, and is multiplied by silu(z).
        accepted: [batch] int32. Where it is positive, the request checks drafts: it leaves the state after each token
            in a column of its `slots`. The number says how many tokens of its last call stand, or is 1 after a prompt.
        checkpoints: [batch, 2] int32: a count of the request's tokens in this call, or 0, and a further slot. That gets
            the states after so many, from which another request can resume.
        quantize: With `z`, as in `wootz.quantize`. The result is then a `Quantized`.
    """
    expect_dims("delta_rule", "q", q, "tokens", "key_heads", "key_dim")
    tokens, key_heads, _ = q.shape
    v, a, b = _by_group("v", v, key_heads, "value_dim"), _by_group("a", a, key_heads), _by_group("b", b, key_heads)
    z = None if z is None else _by_group("z", z, key_heads, "value_dim")

    def kernel(written: Tensor, *quantizer: Any) -> None:
        call(
            native.delta_rule,
            written, dense(q), dense(k), v, a, b, states, slots[:, None] if slots.dim() == 1 else dense(slots),
            dense(lengths), dense(q_starts), max_q_len or 0, dense(accepted), dense(checkpoints), dense(conv_weight),
            conv_states, dense(a_log), dense(dt_bias), z, dense(norm_weight), eps, *quantizer,
        )  # fmt: skip

    return emit("delta_rule", kernel, q, (tokens, v.shape[1] * v.shape[2]), quantize, None, out)
