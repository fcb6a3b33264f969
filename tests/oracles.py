"""The ops and formats in plain torch. Nothing here uses Wootz."""

import torch

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def nvfp4_values(layer):
    """A ModelOpt layer's weight, in float64."""
    codes = torch.stack([layer["weight"] & 15, layer["weight"] >> 4], -1).flatten(1).long()
    values = torch.tensor(E2M1, dtype=torch.float64, device=codes.device)[codes & 7] * (1 - codes // 8 * 2)
    scales = layer["weight_scale"].double().repeat_interleave(16, 1)[:, : codes.shape[1]]
    return values * scales * layer["weight_scale_2"].double()


def random_nvfp4(n, k, scale=None):
    """A ModelOpt layer of random codes. By default it keeps the size of its inputs."""
    return {
        "weight": torch.randint(0, 256, (n, k // 2), dtype=torch.uint8),
        "weight_scale": (torch.rand(n, -(-k // 16)) * 448).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(scale or max(k, 1) ** -0.5 / 750),
    }


def e2m1_codes(x):
    """The nearest code, and of two the even one."""
    distances = (x.abs().clamp(max=6)[..., None] - torch.tensor(E2M1, device=x.device)).abs()
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7], device=x.device)
    return (order[distances[..., order].argmin(-1)] + 8 * x.signbit()).to(torch.uint8)


def quantize_nvfp4(weight, scale=None):
    """ModelOpt's recipe, for a K that is a multiple of 16."""
    groups = weight.float().unflatten(1, (-1, 16))
    scale = (groups.abs().max().double() / 2688).float() if scale is None else scale
    scales = (groups.abs().amax(-1) / (6 * scale)).nan_to_num().clamp(max=448).to(torch.float8_e4m3fn)
    steps = (scales.float() * scale)[..., None]
    codes = e2m1_codes(torch.where(steps > 0, groups / steps, 0)).flatten(1)
    return {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": scales, "weight_scale_2": scale}


def fp8_values(data, scales, rows=None, columns=None):
    """Codes times scales, each of which covers so many rows and columns, or else an equal share."""
    n, k = data.shape
    scales = scales.double().reshape(-1, 1) if scales.dim() < 2 else scales.double()
    for axis, (extent, share) in enumerate(((n, rows), (k, columns))):
        scales = scales.repeat_interleave(share or extent // max(scales.shape[axis], 1), axis)
    return data.double() * scales[:n, :k]


def random_fp8(n, k, blocks):
    """A layer with a scale for each block or for each row, and its values."""
    data = (torch.randn(n, k) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (0.2 + torch.rand((-(-n // 128), -(-k // 128)) if blocks else (n, 1))) * max(k, 1) ** -0.5 / 100
    values = fp8_values(data, scales, *((128, 128) if blocks else ()))
    return {"weight": data, "weight_scale_inv" if blocks else "weight_scale": scales}, values


def to_fp8(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn)


def quantize_fp8(x, group=None, power_of_two=False, limit=torch.inf):
    """vLLM's recipe for each token, or for each group of its values. Gives the codes and the scales."""
    tokens, width = x.shape
    size = group or max(width, 1)
    groups = -(-width // group) if group else 1
    padded = torch.nn.functional.pad(x.float(), (0, groups * size - width)).view(tokens, groups, size)
    largest = padded.abs().amax(-1).clamp(max=limit).clamp(min=1e-10 if group else 2**-9)
    scales = (largest.double() / 448).float()
    if power_of_two:
        mantissas = scales.frexp().mantissa
        scales = torch.where(mantissas == 0.5, scales, scales / mantissas)
    return to_fp8(padded / scales[..., None]).flatten(1)[:, :width], scales


def swizzled(scales):
    """NVFP4's scales as Blackwell takes them."""
    padded = torch.nn.functional.pad(scales.view(torch.uint8), (0, -scales.shape[1] % 4, 0, -scales.shape[0] % 128))
    rows, columns = padded.shape
    return (
        padded.view(rows // 128, 4, 32, columns // 4, 4)
        .permute(0, 3, 2, 1, 4)
        .reshape(rows, columns)
        .view(scales.dtype)
    )


def rms_norm(x, weight, eps):
    x = x.double()
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (1 if weight is None else weight.double())


def rope(x, cos_sin, interleaved=False):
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


def attention(q, k, v, scale=None, causal=True, window=None, softcap=None, sinks=None):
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
