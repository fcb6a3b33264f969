"""Importing this lets a CUDA build of vLLM start without its large extensions, with `register_ops` in their place.

Any other op of theirs raises when it is called, so whatever is generated has come from Wootz. If the extensions are
there, this does nothing. It also works as a plugin for vLLM's own tests: `pytest -p vllm_stand_in`.
"""

import importlib.util
import os
import sys
import types
from pathlib import Path

import torch

from wootz.integrations.vllm import register_ops

EXTENSIONS = ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C")
LIBRARY = torch.library.Library("_C", "FRAGMENT")


def on_the_gpu(host):
    """Pinned memory has the same address there."""
    if not host.numel():
        return torch.empty_like(host, device="cuda")
    host = host if host.is_pinned() else host.pin_memory()
    storage = host.untyped_storage()
    interface = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False), "version": 2}
    mapped = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface, host=host), device="cuda")
    return mapped.view(host.dtype).as_strided(host.shape, host.stride(), host.storage_offset())


# What vLLM asks that is no arithmetic, with an H100's answers.
HELPERS = {
    "cutlass_scaled_mm_supports_fp8(int capability) -> bool": lambda capability: True,
    "cutlass_scaled_mm_supports_block_fp8(int capability) -> bool": lambda capability: True,
    "cutlass_scaled_mm_supports_fp4(int capability) -> bool": lambda capability: False,
    "cutlass_group_gemm_supported(int capability) -> bool": lambda capability: True,
    "weak_ref_tensor(Tensor x) -> Tensor": torch.Tensor.detach,
    "get_cuda_view_from_cpu_tensor(Tensor host) -> Tensor": on_the_gpu,
}
# Its compiler's passes name these as they are imported.
NEVER_CALLED = ("silu_and_mul_per_block_quant", "fused_qk_norm_rope", "cutlass_scaled_mm")


def stand_in():
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    sys.modules.update({f"vllm.{name}": types.ModuleType(f"vllm.{name}") for name in EXTENSIONS})
    for schema, helper in HELPERS.items():
        LIBRARY.impl(LIBRARY.define(schema), helper, "CompositeExplicitAutograd")
    for name in NEVER_CALLED:
        LIBRARY.define(f"{name}() -> ()")
    register_ops()


if not any(Path(importlib.util.find_spec("vllm").origin).parent.glob("_C*.so")):
    stand_in()
