"""The attention implementation "wootz".

Its mask is only each request's range of keys. A mask that ranges cannot describe is made and used by SDPA instead.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

import wootz
from wootz.models import FAMILIES

NAME = "wootz"
PATCHABLE = [name for name, family in FAMILIES.items() if family.patchable]


def takes(dtype: torch.dtype, device: torch.device) -> bool:
    """The kernels have no gradients, and autocast does not reach them."""
    halves = dtype in (torch.bfloat16, torch.float16)
    known = halves or dtype == torch.float32 if device.type == "cpu" else halves and device.type == "cuda"
    if not known or torch.is_grad_enabled():
        return False
    return not torch.is_autocast_enabled(device.type) or torch.get_autocast_dtype(device.type) == dtype


def is_ranges(mask: object) -> bool:
    return isinstance(mask, Tensor) and mask.dtype == torch.int32


def _is_causal(given: dict[str, Any]) -> bool:
    """With or without a window, but with nothing laid over it."""
    config = given.get("config")
    if config is None or config.model_type not in PATCHABLE or config.attention_dropout or "q_offset" not in given:
        return False
    if given.get("local_size") is None:
        return given["mask_function"] is causal_mask_function
    unpacked = given["allow_is_causal_skip"] or given["q_length"] == 1
    return bool(unpacked and not given.get("use_vmap") and getattr(config, "is_causal", True))


def make_mask(**given: Any) -> Tensor | None:
    """int32 [rows, 1, 1, batch + 1]: `q_starts` and `kv_lens`, and with padding the requests and first keys."""
    padding, device = given.get("attention_mask"), torch.device(given["device"])
    # Only the host can tell whether all padding is on the left, and a compiled graph cannot ask it.
    blind = padding is not None and torch.compiler.is_compiling()
    if blind or not (_is_causal(given) and takes(given["dtype"], device)):
        return sdpa_mask(**given)  # type: ignore[no-any-return]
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
            return sdpa_mask(**given)  # type: ignore[no-any-return]
        if any_padding:
            rows = [rows[0], ends - firsts, requests, firsts]
    return torch.stack(rows).int()[:, None, None]


def _end_to_end(keys: Tensor) -> Tensor:
    """From [batch, heads, length, dim], a view [keys, heads, dim] in which request i begins at i * heads * length."""
    batch, heads, length, dim = keys.shape
    return keys.contiguous().as_strided((((batch - 1) * heads + 1) * length, heads, dim), (dim, length * dim, 1))


def _attend(q: Tensor, k: Tensor, v: Tensor, ranges: Tensor, scale: float, window: int | None) -> Tensor:
    batch, q_length = q.shape[:2]
    rows = ranges.view(len(ranges), -1)
    kv_starts = torch.add(rows[3], rows[2], alpha=k.shape[1] * k.shape[2])[:-1] if len(rows) > 2 else None
    k, v = (own.transpose(1, 2) if kv_starts is None else _end_to_end(own) for own in (k, v))
    out = wootz.attention(
        q.flatten(0, 1), k, v, None, rows[1, :-1], q_starts=rows[0] if q_length > 1 else None, max_q_len=q_length,
        scale=scale, window=window, kv_starts=kv_starts,
    )  # fmt: skip
    return torch.unflatten(out, 0, (batch, q_length))


# A compiler must not look inside, because the views depend on how it has laid out the keys.
_opaque_attend = torch.library.custom_op("wootz_transformers::attend", _attend, mutates_args=())
_opaque_attend.register_fake(lambda q, k, v, *_: q.new_empty((*q.shape[:3], v.shape[3])))


def attend(q: Tensor, k: Tensor, v: Tensor, ranges: Tensor, scale: float, window: int | None) -> Tensor:
    """`q` and the result are [batch, queries, heads, dim], and the others [batch, heads, keys, dim]."""
    out: Tensor = (_opaque_attend if torch.compiler.is_compiling() else _attend)(q, k, v, ranges, scale, window)
    return out


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **given: Any) -> Any:
    if given.get("output_attentions"):
        raise ValueError("output_attentions is set, expected it only after model.set_attn_implementation('eager')")
    if not is_ranges(mask):
        return sdpa_attention_forward(module, q, k, v, mask, **given)
    return attend(q.transpose(1, 2), k, v, mask, given["scaling"], given.get("sliding_window")), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, make_mask)
