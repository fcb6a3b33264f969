"""vLLM's ops, as calls of Wootz's public ones."""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import wootz
from wootz import Quantized, Quantizer
from wootz.formats.quantize import FP8, FP8_RANGE, NVFP4_GROUP

Adapter = Callable[..., Any]

# By namespace and schema. An installed vLLM may lack a schema's last arguments.
_ADAPTERS: dict[tuple[str, str], Adapter] = {}
_LIBRARIES: list[torch.library.Library] = []


def _op(signature: str, namespace: str = "_C", returns: str = "()") -> Callable[[Adapter], Adapter]:
    def enlist(adapter: Adapter) -> Adapter:
        name = "" if signature.partition("(")[0] else adapter.__name__
        _ADAPTERS[namespace, f"{name}{signature} -> {returns}"] = adapter
        return adapter

    return enlist


def _activate(name: str, out: Tensor, x: Tensor, *options: float, **named: float) -> None:
    getattr(wootz, name)(x, *options, **named, out=out)


for _signature in (
    "silu_and_mul(Tensor! result, Tensor input)",
    *(f"{name}(Tensor! out, Tensor input)" for name in ("mul_and_silu", "gelu_and_mul", "gelu_tanh_and_mul")),
    *(f"{name}(Tensor! out, Tensor input)" for name in ("gelu_new", "gelu_fast", "gelu_quick")),
    "fatrelu_and_mul(Tensor! out, Tensor input, float threshold)",
    "swigluoai_and_mul(Tensor! out, Tensor input, float alpha=1.702, float limit=7.0)",
):
    _op(_signature)(functools.partial(_activate, _signature.partition("(")[0]))

_op("permute_cols(Tensor A, Tensor perm)", returns="Tensor")(wootz.permute_cols)


# Norms and quantisers. An `emit` is an op with all but its `quantize=` and `out=`.


def _by_one_scale(emit: Adapter, result: Tensor, scale: Tensor) -> None:
    emit(quantize=Quantizer("fp8-tensor", scale), out=Quantized(result, scale))


def _by_measured_scales(emit: Adapter, result: Tensor, scales: Tensor, quantizer: Quantizer) -> None:
    groups = result.shape[-1] // quantizer.group if quantizer.format == "fp8-block" else 1
    rows = scales if scales.dim() == 2 else scales.reshape(-1, groups)
    emit(quantize=quantizer, out=Quantized(result, rows))
    if rows.data_ptr() != scales.data_ptr():
        scales.copy_(rows.view(scales.shape))


def _to_nvfp4(emit: Adapter, result: Tensor, scales: Tensor, reciprocal: Tensor, swizzled: bool) -> None:
    emit(quantize=Quantizer("nvfp4", 1 / reciprocal, swizzled=swizzled), out=Quantized(result, scales.view(FP8)))


def _plain(x: Tensor) -> Adapter:
    return lambda quantize, out: wootz.quantize(x, quantize, out=out)


def _normed(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Adapter:
    return functools.partial(wootz.rms_norm, x, weight, eps, residual=residual)


@_op("(Tensor! result, Tensor input, Tensor? weight, float epsilon)")
def rms_norm(result: Tensor, x: Tensor, weight: Tensor | None, eps: float) -> None:
    wootz.rms_norm(x, weight, eps, out=result)


@_op("(Tensor! input, Tensor! residual, Tensor? weight, float epsilon)")
def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> None:
    wootz.rms_norm(x, weight, eps, residual=residual, out=x)


@_op("(Tensor! result, Tensor input, Tensor weight, Tensor scale, float epsilon)")
def rms_norm_static_fp8_quant(result: Tensor, x: Tensor, weight: Tensor, scale: Tensor, eps: float) -> None:
    _by_one_scale(_normed(x, weight, eps), result, scale)


@_op("(Tensor! result, Tensor input, Tensor! residual, Tensor weight, Tensor scale, float epsilon)")
def fused_add_rms_norm_static_fp8_quant(
    result: Tensor, x: Tensor, residual: Tensor, weight: Tensor, scale: Tensor, eps: float
) -> None:
    _by_one_scale(_normed(x, weight, eps, residual), result, scale)


_DYNAMIC_NORM = "Tensor! result, Tensor input, Tensor weight, Tensor! scale, float epsilon, Tensor? scale_ub"


@_op(f"rms_norm_dynamic_per_token_quant({_DYNAMIC_NORM}, Tensor!? residual)")
@_op(f"rms_norm_per_block_quant({_DYNAMIC_NORM}, Tensor!? residual, int group_size, bool is_scale_transposed)")
def _norm_and_measure(
    result: Tensor, x: Tensor, weight: Tensor, scales: Tensor, eps: float, limit: Tensor | None,
    residual: Tensor | None, group: int = 0, transposed: bool = False,
) -> None:  # fmt: skip
    quantizer = Quantizer("fp8-block", group=group, limit=limit) if group else Quantizer("fp8", limit=limit)
    emit = functools.partial(_normed(x, weight, eps, residual), round_before_weight=True)  # Only these two do.
    _by_measured_scales(emit, result, scales, quantizer)


@_op("(Tensor! result, Tensor input, Tensor scale)")
def silu_and_mul_quant(result: Tensor, x: Tensor, scale: Tensor) -> None:
    _by_one_scale(functools.partial(wootz.silu_and_mul, x), result, scale)


@_op("(Tensor! result, Tensor! result_block_scale, Tensor input, Tensor input_global_scale)")
def silu_and_mul_nvfp4_quant(result: Tensor, scales: Tensor, x: Tensor, reciprocal: Tensor) -> None:
    _to_nvfp4(functools.partial(wootz.silu_and_mul, x), result, scales, reciprocal, swizzled=True)


@_op("(Tensor! result, Tensor input, Tensor scale, int[]? group_shape=None)")
def static_scaled_fp8_quant(result: Tensor, x: Tensor, scale: Tensor, group_shape: list[int] | None = None) -> None:
    if scale.numel() > 1:
        if scale.dim() == 1 and group_shape is None:
            raise ValueError("static_scaled_fp8_quant: group_shape is None, expected one for a vector of scales")
        inverse = 1 / (
            scale if scale.dim() == 2 else scale[None] if group_shape and group_shape[0] < 0 else scale[:, None]
        )
        groups = x.reshape(len(inverse), -1, inverse.shape[1], x.shape[-1] // inverse.shape[1])
        x, scale = (groups * inverse[:, None, :, None]).view(x.shape), scale.new_ones(1)
    _by_one_scale(_plain(x), result[: len(x)], scale)


@_op("(Tensor! result, Tensor input, Tensor! scale)")
def dynamic_scaled_fp8_quant(result: Tensor, x: Tensor, scale: Tensor) -> None:
    wootz.quantize(x, "fp8-tensor", out=Quantized(result[: len(x)], scale.view(-1)[:1]))


@_op("(Tensor! result, Tensor input, Tensor! scale, Tensor? scale_ub)")
def dynamic_per_token_scaled_fp8_quant(result: Tensor, x: Tensor, scales: Tensor, limit: Tensor | None) -> None:
    tokens = x.shape[:-1].numel()
    _by_measured_scales(_plain(x), result[: len(x)], scales.view(-1, 1)[:tokens], Quantizer("fp8", limit=limit))


@_op(
    "(Tensor input, Tensor! output_q, Tensor! output_s, int group_size, float eps, float fp8_min, float fp8_max, "
    "bool scale_ue8m0, bool dummy_is_scale_transposed, bool dummy_is_tma_aligned)"
)
def per_token_group_fp8_quant(
    x: Tensor, result: Tensor, scales: Tensor, group: int, eps: float, least: float, most: float, rounds: bool, *_: bool
) -> None:
    if (eps, least, most) != (1e-10, -FP8_RANGE, FP8_RANGE):
        raise ValueError(f"per_token_group_fp8_quant: eps and the range are {eps, least, most}, expected 1e-10 and 448")
    _by_measured_scales(_plain(x), result, scales, Quantizer("fp8-block", group=group, power_of_two=rounds))


_FP4_QUANT = "Tensor input, Tensor input_scale, bool is_sf_swizzled_layout"


@_op(f"scaled_fp4_quant.out({_FP4_QUANT}, *, Tensor(a!) output, Tensor(b!) output_scale)")
def _fp4_quant_into(x: Tensor, reciprocal: Tensor, swizzled: bool, *, output: Tensor, output_scale: Tensor) -> None:
    if padding := 2 * output.shape[-1] - x.shape[-1]:
        x = torch.nn.functional.pad(x, (0, padding))
    _to_nvfp4(_plain(x), output, output_scale, reciprocal, swizzled)


def _new_fp4(x: Tensor, reciprocal: Tensor, swizzled: bool) -> tuple[Tensor, Tensor]:
    tokens, groups = x.shape[0], x.shape[1] // NVFP4_GROUP
    scales = ((tokens + 127) // 128 * 128, (groups + 3) // 4) if swizzled else (tokens, groups)
    codes = x.new_empty((tokens, x.shape[1] // 2), dtype=torch.uint8)
    return codes, x.new_empty(scales, dtype=torch.int32 if swizzled else torch.uint8)


@_op(f"({_FP4_QUANT})", returns="(Tensor, Tensor)")
def scaled_fp4_quant(x: Tensor, reciprocal: Tensor, swizzled: bool) -> tuple[Tensor, Tensor]:
    codes, scales = _new_fp4(x, reciprocal, swizzled)
    _fp4_quant_into(x, reciprocal, swizzled, output=codes, output_scale=scales)
    return codes, scales


# Rope, caches and attention.


@_op(
    "(Tensor positions, Tensor! query, Tensor!? key, int head_size, Tensor cos_sin_cache, bool is_neox, "
    "int rope_dim_offset=0, bool inverse=False)"
)
def rotary_embedding(
    positions: Tensor, q: Tensor, k: Tensor | None, dim: int, cos_sin: Tensor, is_neox: bool, offset: int = 0,
    inverse: bool = False,
) -> None:  # fmt: skip
    def by_head(x: Tensor) -> Tensor:
        return x.view(positions.shape[0], x.shape[leading:].numel() // dim, dim)[..., offset:]

    leading, positions = positions.dim(), positions.flatten()
    if inverse:
        cos, sin = cos_sin[positions].chunk(2, 1)
        cos_sin, positions = torch.cat([cos, -sin], 1), torch.arange(len(positions), device=q.device)
    wootz.rope(positions, by_head(q), None if k is None else by_head(k), cos_sin, interleaved=not is_neox)


@_op(
    "(Tensor key, Tensor value, Tensor! key_cache, Tensor! value_cache, Tensor slot_mapping, str kv_cache_dtype, "
    "Tensor k_scale, Tensor v_scale)",
    "_C_cache_ops",
)
def reshape_and_cache_flash(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, kind: str, k_scale: Tensor, v_scale: Tensor
) -> None:
    if kind not in ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3"):
        raise ValueError(f"write_cache: kv_cache_dtype is {kind!r}, expected 'auto', a 16-bit dtype or 'fp8_e4m3'")
    scales = {"k_scale": k_scale, "v_scale": v_scale} if kind.startswith("fp8") else {}
    wootz.write_cache(k[: len(slots)], v[: len(slots)], k_cache, v_cache, slots, **scales)


@_op(
    "(Tensor kv_c, Tensor k_pe, Tensor! kv_cache, Tensor slot_mapping, str kv_cache_dtype, Tensor scale, "
    "bool skip_scale=False)",
    "_C_cache_ops",
)
def concat_and_cache_mla(
    latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor, kind: str, scale: Tensor, skip_scale: bool = False
) -> None:
    scale = torch.ones_like(scale) if skip_scale else scale
    latents, ropes = cache.unsqueeze(2).tensor_split([latent.shape[1]], 3)
    reshape_and_cache_flash(latent[:, None], k_rope[:, None], latents, ropes, slots, kind, scale, scale)


@_op(
    "(Tensor! output, Tensor!? output_lse, Tensor prefix_output, Tensor prefix_lse, Tensor suffix_output, "
    "Tensor suffix_lse, int!? prefill_tokens_with_context, Tensor? output_scale=None)"
)
def merge_attn_states(
    out: Tensor, out_lse: Tensor | None, prefix: Tensor, prefix_lse: Tensor, suffix: Tensor, suffix_lse: Tensor,
    with_prefix: int | None, scale: Tensor | None = None,
) -> None:  # fmt: skip
    if with_prefix is not None and with_prefix < len(out):
        prefix_lse = prefix_lse.clone()
        prefix_lse[:, with_prefix:] = -torch.inf
    merged, lse = wootz.merge_attn_states(
        prefix, prefix_lse, suffix, suffix_lse, return_lse=True, out=out if scale is None else None
    )
    if out_lse is not None:
        out_lse.copy_(lse)
    if scale is not None:
        _by_one_scale(_plain(merged), out, scale)


# Routers, and the GEMMs of MLA.


@_op(
    "(Tensor! topk_weights, Tensor! topk_indices, Tensor! token_expert_indices, Tensor gating_output, "
    "bool renormalize, Tensor? bias, Tensor? is_padding=None)",
    "_moe_C",
)
def topk_softmax(
    weights: Tensor, ids: Tensor, sources: Tensor, logits: Tensor, renormalize: bool, bias: Tensor | None,
    padding: Tensor | None = None,
) -> None:  # fmt: skip
    own = ids if ids.dtype == torch.int32 else torch.empty_like(ids, dtype=torch.int32)
    wootz.route(logits, ids.shape[1], bias=bias, renormalize=renormalize, padding=padding, out=(weights, own))
    if own is not ids:
        ids.copy_(own)
    sources.copy_(torch.arange(ids.numel(), device=ids.device).view(ids.shape[::-1]).T)


def _new_routing(scores: Tensor, groups: int, top_groups: int, top_k: int, *_: Any) -> tuple[Tensor, ...]:
    return tuple(scores.new_empty((scores.shape[0], top_k), dtype=dtype) for dtype in (torch.float32, torch.int32))


@_op(
    "(Tensor scores, int n_group, int topk_group, int topk, bool renormalize, float routed_scaling_factor, "
    "Tensor bias, int scoring_func, Tensor? is_padding=None)",
    "_moe_C",
    returns="(Tensor, Tensor)",
)
def grouped_topk(
    scores: Tensor,
    groups: int,
    top_groups: int,
    top_k: int,
    renormalize: bool,
    scale: float,
    bias: Tensor,
    sigmoid: int,
    padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Without `sigmoid`, the scores are probabilities already."""
    return wootz.route(
        scores if sigmoid else scores.float().logit(), top_k, scoring="sigmoid", bias=bias, groups=groups,
        top_groups=top_groups, renormalize=renormalize, scale=scale, padding=padding,
    )  # fmt: skip


@_op("(Tensor! output, Tensor mat_a, Tensor mat_b, bool enable_pdl=False)")
def dsv3_fused_a_gemm(out: Tensor, x: Tensor, transposed: Tensor, enable_pdl: bool = False) -> None:
    wootz.linear(x, transposed.T, out=out)


@_op("(Tensor! output, Tensor mat_a, Tensor mat_b)", "_moe_C")
def dsv3_router_gemm(out: Tensor, x: Tensor, weight: Tensor) -> None:
    wootz.linear(x, weight, out=out)


_FAKES: dict[str, Adapter] = {
    "permute_cols": lambda x, perm: x.new_empty((*x.shape[:-1], perm.shape[0])),
    "scaled_fp4_quant": _new_fp4,
    "grouped_topk": _new_routing,
}


def _agrees(theirs: Any, ours: Any) -> bool:
    """Theirs may lack last arguments that have defaults."""
    kinds, own = ([(str(argument.type), argument.is_write) for argument in s.arguments] for s in (theirs, ours))
    return kinds == own[: len(kinds)] and all(argument.has_default_value() for argument in ours.arguments[len(kinds) :])


def register_ops() -> None:
    """Runs `torch.ops._C`, `_moe_C` and `_C_cache_ops` on Wootz: the pointwise ops, quantisers, cache writes, routers,
    `merge_attn_states` and `dsv3_*`. Ops that vLLM's extension has not defined are defined here.
    """
    if _LIBRARIES:
        return
    with contextlib.suppress(ImportError):  # Loaded later, its extension would abort on the names that are taken.
        importlib.import_module("vllm._custom_ops")
    for (namespace, text), adapter in _ADAPTERS.items():
        _LIBRARIES.append(library := torch.library.Library(namespace, "FRAGMENT"))
        name, ours = text.partition("(")[0], torch._C.parse_schema(text)
        found = getattr(getattr(getattr(torch.ops, namespace), ours.name, None), ours.overload_name or "default", None)
        if found is None:
            library.define(text)
            if name in _FAKES:
                torch.library.register_fake(f"{namespace}::{name}", _FAKES[name], lib=library)
        elif not _agrees(found._schema, ours):
            warnings.warn(f"Wootz leaves {found._schema} to vLLM, because it expected {text}", stacklevel=2)
            continue
        for key in ("CPU", "CUDA"):
            library.impl(name, adapter, key, allow_override=True)
