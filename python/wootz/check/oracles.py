"""The ops and formats in plain torch. Nothing here uses Wootz."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

Layer = dict[str, Tensor]
Function = Callable[[Tensor], Tensor]

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def _e2m1_values(packed: Tensor) -> Tensor:
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()
    return torch.tensor(E2M1, dtype=torch.float64, device=codes.device)[codes & 7] * (1 - codes // 8 * 2)


def nvfp4_values(layer: Layer) -> Tensor:
    """A ModelOpt layer's weight, in float64."""
    values = _e2m1_values(layer["weight"])
    scales = layer["weight_scale"].double().repeat_interleave(16, 1)[:, : values.shape[1]]
    return values * scales * layer["weight_scale_2"].double()


def mxfp4_values(layer: Layer) -> Tensor:
    values = _e2m1_values(layer["weight"])
    return (
        values
        * (layer["weight_scale"].long() + 1023 - 127 << 52)
        .view(torch.float64)
        .repeat_interleave(32, 1)[:, : values.shape[1]]
    )


def random_mxfp4(n: int, k: int) -> Layer:
    """It keeps the size of its inputs, roughly."""
    largest = 126 - k.bit_length() // 2
    scales = torch.randint(largest - 4, largest + 1, (n, -(-k // 32)), dtype=torch.uint8)
    return {"weight": torch.randint(0, 256, (n, k // 2), dtype=torch.uint8), "weight_scale": scales}


def in_words(nibbles: Tensor) -> Tensor:
    """Each eight of a row in an int32, from its lowest bits on."""
    padded = F.pad(nibbles.long(), (0, -nibbles.shape[1] % 8)).view(len(nibbles), -(-nibbles.shape[1] // 8), 8)
    return (padded << 4 * torch.arange(8, device=nibbles.device)).sum(2).int()


def random_int4(n: int, k: int, dtype: torch.dtype, group: int, symmetric: bool = False) -> tuple[Layer, Tensor]:
    """A layer of compressed-tensors, and its values. It keeps the size of its inputs."""
    codes, shape = torch.randint(16, (n, k)), (n, -(-k // group))
    zeros = torch.full(shape, 8) if symmetric else torch.randint(16, shape)
    scales = ((0.2 + torch.rand(shape)) * torch.randn(shape).sign() * max(k, 1) ** -0.5 / 5).to(dtype)
    own = torch.arange(k) // group
    layer = {"weight_packed": in_words(codes), "weight_scale": scales, "weight_shape": torch.tensor([n, k])}
    return layer | ({} if symmetric else {"weight_zero_point": in_words(zeros.T).T}), (
        codes - zeros[:, own]
    ) * scales.double()[:, own]


def with_outliers(weight: Tensor) -> Tensor:
    """One value in 2,000 becomes far smaller than its neighbours."""
    return weight.where(torch.rand(weight.shape) > 5e-4, weight * 2**-24)


def random_nvfp4(n: int, k: int, scale: float | None = None) -> Layer:
    """A ModelOpt layer of random codes. By default it keeps the size of its inputs."""
    return {
        "weight": torch.randint(0, 256, (n, k // 2), dtype=torch.uint8),
        "weight_scale": (torch.rand(n, -(-k // 16)) * 448).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(scale or max(k, 1) ** -0.5 / 750),
    }


def e2m1_codes(x: Tensor) -> Tensor:
    """The nearest code, and of two the even one."""
    distances = (x.abs().clamp(max=6)[..., None] - torch.tensor(E2M1, device=x.device)).abs()
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7], device=x.device)
    return (order[distances[..., order].argmin(-1)] + 8 * x.signbit()).to(torch.uint8)


def quantize_nvfp4(weight: Tensor, scale: Tensor | None = None) -> Layer:
    """ModelOpt's recipe, for a K that is a multiple of 16."""
    groups = weight.float().unflatten(1, (-1, 16))
    scale = (groups.abs().max().double() / 2688).float() if scale is None else scale
    scales = (groups.abs().amax(-1) / (6 * scale)).nan_to_num().clamp(max=448).to(torch.float8_e4m3fn)
    steps = (scales.float() * scale)[..., None]
    codes = e2m1_codes(torch.where(steps > 0, groups / steps, 0)).flatten(1)
    return {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": scales, "weight_scale_2": scale}


def fp8_values(data: Tensor, scales: Tensor, rows: int | None = None, columns: int | None = None) -> Tensor:
    """Codes times scales, each of which covers so many rows and columns, or else an equal share."""
    n, k = data.shape
    scales = scales.double().reshape(-1, 1) if scales.dim() < 2 else scales.double()
    for axis, (extent, share) in enumerate(((n, rows), (k, columns))):
        scales = scales.repeat_interleave(share or extent // max(scales.shape[axis], 1), axis)
    return data.double() * scales[:n, :k]


def random_fp8(n: int, k: int, blocks: bool) -> tuple[Layer, Tensor]:
    """A layer with a scale for each block or for each row, and its values."""
    data = (torch.randn(n, k) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (0.2 + torch.rand((-(-n // 128), -(-k // 128)) if blocks else (n, 1))) * max(k, 1) ** -0.5 / 100
    values = fp8_values(data, scales, *((128, 128) if blocks else ()))
    return {"weight": data, "weight_scale_inv" if blocks else "weight_scale": scales}, values


def to_fp8(x: Tensor) -> Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn)


def quantize_fp8(
    x: Tensor, group: int | None = None, power_of_two: bool = False, limit: float = torch.inf
) -> tuple[Tensor, Tensor]:
    """vLLM's recipe for each token, or for each group of its values. Gives the codes and the scales."""
    tokens, width = x.shape
    size = group or max(width, 1)
    groups = -(-width // group) if group else 1
    padded = F.pad(x.float(), (0, groups * size - width)).view(tokens, groups, size)
    largest = padded.abs().amax(-1).clamp(max=limit).clamp(min=1e-10 if group else 2**-9)
    scales = (largest.double() / 448).float()
    if power_of_two:
        mantissas = scales.frexp().mantissa
        scales = torch.where(mantissas == 0.5, scales, scales / mantissas)
    return to_fp8(padded / scales[..., None]).flatten(1)[:, :width], scales


def swizzled(scales: Tensor) -> Tensor:
    """NVFP4's scales as Blackwell takes them."""
    padded = F.pad(scales.view(torch.uint8), (0, -scales.shape[1] % 4, 0, -scales.shape[0] % 128))
    rows, columns = padded.shape
    return (
        padded.view(rows // 128, 4, 32, columns // 4, 4)
        .permute(0, 3, 2, 1, 4)
        .reshape(rows, columns)
        .view(scales.dtype)
    )


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    x = x.double()
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (1 if weight is None else weight.double())


def rope(x: Tensor, cos_sin: Tensor, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    """`cos_sin` has a row for each token. Also gives the size of the terms of each sum."""
    x, (cos, sin) = x.double(), cos_sin.double()[:, None].tensor_split(2, -1)
    half = cos.shape[-1]
    first, second = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    )
    out, size = x.clone(), x.abs()
    out[..., first], out[..., second] = (
        x[..., first] * cos - x[..., second] * sin,
        x[..., second] * cos + x[..., first] * sin,
    )
    size[..., first] = size[..., second] = x[..., first].abs() + x[..., second].abs()
    return out, size


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """One request, whose queries are its last positions. Gives the output, the same of |v|, and the log-sum-exp."""
    queries, keys, v = len(q), len(k), v.double()
    scores = torch.einsum("thgd,khd->hgtk", q.double().unflatten(1, (k.shape[1], -1)), k.double())
    scores *= q.shape[-1] ** -0.5 if scale is None else scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    age = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    scores = scores.masked_fill((age < 0) & causal | (age >= (window or 2**40)), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double().view(k.shape[1], -1, 1, 1).expand(-1, -1, queries, 1)], -1)
    weights = scores.softmax(-1).nan_to_num()[..., :keys]
    out, size = (torch.einsum("hgtk,khd->thgd", weights, values).flatten(1, 2) for values in (v, v.abs()))
    return out, size, scores.logsumexp(-1).flatten(0, 1)


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def gated(function: Function, swapped: bool = False) -> Function:
    def whole(x: Tensor) -> Tensor:
        gate, values = x.tensor_split(2, -1)[:: -1 if swapped else 1]
        return function(gate) * values

    return whole


def swigluoai(x: Tensor) -> Tensor:
    gate, values = x[..., ::2].clamp(max=7), x[..., 1::2].clamp(-7, 7)
    return (values + 1) * gate * (1.702 * gate).sigmoid()


AS_TORCH = {
    "silu_and_mul": gated(F.silu),
    "mul_and_silu": gated(F.silu, swapped=True),
    "gelu_and_mul": gated(F.gelu),
    "gelu_tanh_and_mul": gated(gelu_tanh),
    "fatrelu_and_mul": gated(lambda x: F.threshold(x, 0, 0)),
}
ACTIVATIONS = AS_TORCH | {"swigluoai_and_mul": swigluoai, "gelu_new": gelu_tanh, "gelu_fast": gelu_tanh}
ACTIVATIONS |= {"gelu_quick": lambda x: x * (1.702 * x).sigmoid()}


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str,
    bias: Tensor | None,
    groups: int,
    top_groups: int,
    renormalize: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Weights, ids, and for each token the least gap between two things that were compared and are not equal."""
    scores = logits.double().softmax(-1) if scoring == "softmax" else logits.double().sigmoid()
    keys = (logits.double() if bias is None else scores + bias.double()).unflatten(1, (groups, -1))
    merits, order = (
        keys.topk(min(1 + (bias is not None), keys.shape[2])).values.sum(-1).sort(descending=True, stable=True)
    )
    kept = torch.zeros_like(order, dtype=torch.bool).scatter_(1, order[:, :top_groups], True)
    keys, ids = keys.masked_fill(~kept[..., None], -torch.inf).flatten(1).sort(descending=True, stable=True)
    weights = scores.gather(1, ids[:, :top_k])
    gaps = -torch.cat([merits[:, : top_groups + 1].diff(), keys[:, : top_k + 1].diff(), -torch.ones(len(keys), 1)], 1)
    return weights * scale / (weights.sum(1, keepdim=True) if renormalize else 1), ids[:, :top_k], gaps.amin(1)


def probabilities(logits: Tensor, temperature: float, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0) -> Tensor:
    logits = logits.double()
    if top_k:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
    p = (logits / temperature).softmax(0)
    p = p * ((p * (p > p[:, None])).sum(1) < top_p)
    p = p * (p >= min_p * p.max())
    return p / p.sum()


def penalized(
    logits: Tensor, prompt: Tensor, new: Tensor, repetition: float, presence: float, frequency: float
) -> Tensor:
    """One row."""
    logits, tokens = logits.double(), torch.arange(len(logits))
    seen, times = torch.isin(tokens, torch.cat([prompt, new])), (tokens[:, None] == new).sum(1).double()
    logits = torch.where(seen, logits * repetition ** -logits.sign(), logits)
    return logits - frequency * times - presence * times.sign()


def convolved(x: Tensor, weight: Tensor) -> Tensor:
    """Causally, each of [tokens, channels] by its own taps, in float64."""
    return (F.pad(x.double(), (0, 0, weight.shape[1] - 1, 0)).unfold(0, weight.shape[1], 1) * weight).sum(2)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decays: Tensor, betas: Tensor, state: Tensor, kept: int = 1
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """o, how long its rows would be at random, and the last `kept` states. A state is [heads, value_dim, key_dim]."""
    dim, decays = q.shape[2], log_decays.double().exp()[..., None, None]
    q, k = (own.repeat_interleave(v.shape[1] // own.shape[1], 1)[..., None] for own in (q * dim**-0.5, k))
    results, lengths, states = [], [], list[Tensor]()
    for own_q, own_k, own_v, decay, beta in zip(
        q, k, v[..., None], decays, betas.double()[..., None, None], strict=True
    ):
        state = state * decay
        state = torch.baddbmm(state, beta * (own_v - state @ own_k), own_k.mT)
        results.append(state @ own_q)
        lengths.append(state.norm(dim=(1, 2)))
        states = [*states, state][-kept:]
    o = torch.stack(results)[..., 0]
    return o, o.norm(dim=2) + torch.stack(lengths) * q.norm(dim=(2, 3)) * dim**-0.5, states
