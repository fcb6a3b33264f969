"""Two attention implementations, which compute what transformers' "sdpa" does.

The kernel needs each request's range of keys, and no mask. "wootz" makes only those ranges, and so is for models whose
code is known never to look into a mask. "wootz_sdpa" makes SDPA's mask, and attaches the ranges to it: a mask that a
model has changed has lost them. Wherever there are no ranges, SDPA runs.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

import wootz
from wootz._tensors import is_readable

RANGES, MASKED = IMPLEMENTATIONS = "wootz", "wootz_sdpa"
_FOR_SDPA = "position_bias", "softcap", "s_aux"  # Arguments of attention that only SDPA knows what to do with.


def takes(dtype: torch.dtype, device: torch.device) -> bool:
    """The kernels have no gradients, and autocast does not reach them."""
    if not has_kernels(dtype, device) or torch.is_grad_enabled():
        return False
    return not torch.is_autocast_enabled(device.type) or torch.get_autocast_dtype(device.type) == dtype


def has_kernels(dtype: torch.dtype, device: torch.device) -> bool:
    halves = dtype in (torch.bfloat16, torch.float16)
    return halves or dtype == torch.float32 if device.type == "cpu" else halves and device.type == "cuda"


def is_ranges(mask: object) -> bool:
    return isinstance(mask, Tensor) and mask.dtype == torch.int32


def _is_causal(given: dict[str, Any]) -> bool:
    """With or without a sliding window, but with nothing laid over it."""
    if given.get("local_size") is None:
        return given.get("mask_function") is causal_mask_function
    config = given.get("config")
    slides = getattr(config, "is_causal", True) and not getattr(config, "attention_chunk_size", None)
    decodes = given["q_length"] == 1 and "allow_is_bidirectional_skip" not in given
    return bool(slides and (given.get("allow_is_causal_skip") or decodes) and not given.get("use_vmap"))


def _ranges(given: dict[str, Any]) -> Tensor | None:
    """int32 [rows, 1, 1 + window, batch + 1]: `q_starts` and `kv_lens`, and with padding the requests and first keys.

    The window is in the shape, because the host must know it, and only a tensor can pass for a mask.
    """
    if not given.keys() >= {"q_offset", "dtype", "device"}:
        return None
    padding, device = given.get("attention_mask"), torch.device(given["device"])
    # Only the host can tell whether all padding is on the left, and a graph cannot ask it.
    blind = padding is not None and (torch.compiler.is_compiling() or not is_readable(padding))
    if blind or not (_is_causal(given) and takes(given["dtype"], device)):
        return None
    q_length, kv_length, kv_offset = given["q_length"], given["kv_length"], given["kv_offset"]
    requests = torch.arange(given["batch_size"] + 1, dtype=torch.int32, device=device)
    ends = torch.zeros_like(requests) + (given["q_offset"] + q_length - kv_offset)
    rows = [requests * q_length, ends]
    if padding is not None:
        keys = torch.arange(kv_length, device=device)
        real = torch.nn.functional.pad(padding, (-kv_offset, kv_offset + kv_length - padding.shape[1]))
        real = torch.nn.functional.pad(real, (0, 0, 0, 1), value=True) & (keys < ends[:, None])
        firsts = ends - real.sum(1)
        is_range = (real == (keys >= firsts[:, None]) & (keys < ends[:, None])).all()
        on_the_left, any_padding = torch.stack([is_range, firsts.any()]).tolist()
        if not on_the_left:
            return None
        if any_padding:
            rows = [rows[0], ends - firsts, requests, firsts]
    window = given.get("local_size") or 0
    return torch.stack(rows).int()[:, None, None].expand(-1, -1, 1 + (window if window < kv_length else 0), -1)


def _ranges_or_mask(**given: Any) -> Any:
    ranges = None if getattr(given.get("config"), "attention_dropout", 0) else _ranges(given)
    return sdpa_mask(**given) if ranges is None else ranges


def _mask_with_ranges(**given: Any) -> Any:
    if torch.compiler.is_compiling():
        return sdpa_mask(**given)
    with torch.inference_mode(False):  # So that it has a version, which shows a change in place.
        mask = sdpa_mask(**given)
    if mask is not None:
        mask.wootz_ranges = _ranges(given), mask._version
    return mask


def _end_to_end(keys: Tensor) -> Tensor:
    """From [batch, heads, length, dim], a view [keys, heads, dim] in which request i begins at i * heads * length."""
    batch, heads, length, dim = keys.shape
    return keys.contiguous().as_strided((((batch - 1) * heads + 1) * length, heads, dim), (dim, length * dim, 1))


def _attend(q: Tensor, k: Tensor, v: Tensor, ranges: Tensor | None, scale: float | None) -> Tensor:
    """`q` and the result are [batch, queries, heads, dim], and the others [batch, heads, keys, dim].

    Without `ranges`, as in SDPA, one query sees all keys, and several are the first positions.
    """
    (batch, q_length), window, kv_starts = q.shape[:2], None, None
    if ranges is None:
        kv_lens = q.new_full((batch,), k.shape[2] if q_length == 1 else q_length, dtype=torch.int32)
        q_starts = None
        if q_length > 1:
            q_starts = torch.arange(0, (batch + 1) * q_length, q_length, dtype=torch.int32, device=q.device)
    else:
        rows, window = ranges[:, 0, 0], ranges.shape[2] - 1 or None
        q_starts, kv_lens = rows[0] if q_length > 1 else None, rows[1, :-1]
        kv_starts = torch.add(rows[3], rows[2], alpha=k.shape[1] * k.shape[2])[:-1] if len(rows) > 2 else None
    k, v = (own.transpose(1, 2) if kv_starts is None else _end_to_end(own) for own in (k, v))
    out = wootz.attention(
        q.flatten(0, 1), k, v, None, kv_lens, q_starts=q_starts, max_q_len=q_length, scale=scale, window=window,
        kv_starts=kv_starts,
    )  # fmt: skip
    return torch.unflatten(out, 0, (batch, q_length))


# A compiler must not look inside, because the views depend on how it has laid out the keys.
_opaque_attend = torch.library.custom_op("wootz_transformers::attend", _attend, mutates_args=())
_opaque_attend.register_fake(lambda q, k, v, *_: q.new_empty((*q.shape[:3], v.shape[3])))


def _suits(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether the kernels on tensor cores take them."""
    alike = q.dtype == k.dtype == v.dtype and k.shape[:3] == v.shape[:3] and q.shape[0] == k.shape[0]
    fast = all(dim % 8 == 0 and dim <= 512 for dim in (q.shape[3], v.shape[3]))
    return alike and fast and q.shape[2] <= k.shape[2] and takes(q.dtype, q.device)


def _attached_ranges(mask: Any, q: Tensor, k: Tensor) -> Any:
    ranges, version = (None, None) if torch.compiler.is_compiling() else getattr(mask, "wootz_ranges", (None, None))
    whole = ranges is not None and mask._version == version and mask.shape == (q.shape[0], 1, q.shape[2], k.shape[2])
    return ranges if whole else None


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, dropout: float = 0.0,
    scaling: float | None = None, is_causal: bool | None = None, **given: Any,
) -> Any:  # fmt: skip
    """With the arguments of `sdpa_attention_forward`."""
    if given.get("output_attentions"):
        raise ValueError("output_attentions is set, expected it only after model.set_attn_implementation('eager')")
    ranges = mask = attention_mask
    if not is_ranges(mask):
        ranges = _attached_ranges(mask, query, key)
        causal = mask is None and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
        plain = not dropout and all(given.get(name) is None for name in _FOR_SDPA)
        if not ((ranges is not None or causal) and plain and _suits(query, key, value)):
            given |= {"dropout": dropout, "scaling": scaling, "is_causal": is_causal}
            return sdpa_attention_forward(module, query, key, value, mask, **given)
    attend = _opaque_attend if torch.compiler.is_compiling() else _attend
    return attend(query.transpose(1, 2), key, value, ranges, scaling), None


for _name, _make_mask in (RANGES, _ranges_or_mask), (MASKED, _mask_with_ranges):
    AttentionInterface.register(_name, attention)
    AttentionMaskInterface.register(_name, _make_mask)
