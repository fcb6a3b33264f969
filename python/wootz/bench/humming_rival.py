"""NVFP4 layers of humming, which vLLM takes for them on Hopper. Its package, humming-kernels, is optional."""

import functools
import importlib
import importlib.util
from typing import Any

import torch
from torch import Tensor

import wootz
from wootz.bench.case import Call, expect_close, random

CONFIG = {"quant_method": "modelopt", "quant_algo": "nvfp4"}


def is_installed() -> bool:
    return importlib.util.find_spec("humming") is not None


@functools.lru_cache(maxsize=1)
def _layers(n: int, k: int, sets: int) -> tuple[list[Any], Tensor]:
    """Also the first one's values."""
    layers: list[Any] = []
    for _ in range(sets):
        own = wootz.quantize(random(n, k, scale=k**-0.5), "nvfp4")
        assert own.global_scale is not None
        tensors = {"weight": own.data, "weight_scale": own.scales, "weight_scale_2": own.global_scale.view(1)}
        with torch.device("cuda"):
            layer = importlib.import_module("humming.layer").HummingLayer(n, k, CONFIG, torch_dtype=torch.bfloat16)
        layer.load_from_tensors(tensors)
        layer.transform()
        layers.insert(0, layer)
    return layers, wootz.pack(tensors).dequantize()


def nvfp4_gemm(x: Tensor, out: Tensor, sets: int) -> Call:
    """With humming's own choice of kernel, as in vLLM. Its result is checked first."""
    layers, values = _layers(out.shape[1], x.shape[1], sets)

    def call(i: int) -> Any:
        return layers[i % sets](x, outputs=out)

    expect_close(call(0), x.float() @ values.T, 2**-6)  # It rounds on the way, more than once.
    return call
