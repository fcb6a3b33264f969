"""The 4-bit layers that vLLM takes on Hopper: humming's, and for INT4 its own Machete. Their packages are optional."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import wootz
from wootz.bench.case import Call, expect_close, random
from wootz.formats import BY_NAME
from wootz.formats.schemes import read_scheme

CONFIGS: dict[str | None, dict[str, Any]] = {
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "nvfp4"},
    "mxfp4": {"quant_method": "mxfp4"},
    "int4": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
}

Layer = Callable[[Tensor, Tensor], Any]  # Takes x, and a place for the result that it may ignore.


def random_layer(format: str, n: int, k: int) -> dict[str, Tensor]:
    return BY_NAME[format].store(random(n, k, scale=k**-0.5), read_scheme(CONFIGS[format])(".experts."))


def _humming(format: str, n: int, k: int, tensors: dict[str, Tensor]) -> Layer:
    with torch.device("cuda"):
        layer = importlib.import_module("humming.layer").HummingLayer(n, k, CONFIGS[format], torch_dtype=torch.bfloat16)
    layer.load_from_tensors({name: own.reshape(own.shape or 1) for name, own in tensors.items()})
    layer.transform()
    return lambda x, out: layer(x, outputs=out)


def _machete(format: str, n: int, k: int, tensors: dict[str, Tensor]) -> Layer:
    ops, codes = (
        importlib.import_module("vllm._custom_ops"),
        importlib.import_module("vllm.scalar_type").scalar_types.uint4b8,
    )
    packed = ops.machete_prepack_B(tensors["qweight"].T.contiguous().T, torch.bfloat16, codes, torch.bfloat16)
    options = {"b_group_scales": tensors["scales"], "b_group_size": CONFIGS[format]["group_size"]}
    return lambda x, out: ops.machete_mm(x, packed, codes, **options)


@functools.lru_cache(maxsize=1)
def _layers(format: str, n: int, k: int, sets: int) -> tuple[dict[str, list[Layer]], Tensor]:
    """By rival, those that are installed. Also their values, which are the same in all."""
    stored = random_layer(format, n, k)
    makers = {"humming": _humming} if importlib.util.find_spec("humming") else {}
    makers |= {"machete": _machete} if format == "int4" and importlib.util.find_spec("vllm") else {}
    return {
        rival: [make(format, n, k, {name: own.clone() for name, own in stored.items()}) for _ in range(sets)]
        for rival, make in makers.items()
    }, wootz.pack(stored).dequantize()


def gemms(format: str | None, x: Tensor, out: Tensor, sets: int) -> dict[str, Call]:
    """With their own choice of kernel, as in vLLM. Their results are checked first."""
    if format not in CONFIGS:
        return {}
    layers, values = _layers(format, out.shape[1], x.shape[1], sets)
    for first, *_ in layers.values():
        expect_close(first(x, out), x.float() @ values.T, 2**-6)  # They round on the way, more than once.
    return {rival: functools.partial(lambda own, i: own[i % sets](x, out), own) for rival, own in layers.items()}
