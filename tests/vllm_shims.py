"""A plugin for the tests. It lets vLLM's CUDA wheel run its engine on a CPU, with its Triton kernels interpreted.

vLLM makes no layer that it has no kernel for, and there it has few. Those that Wootz is to take over are let through.
"""

import logging
import os
from pathlib import Path
from unittest import mock

import torch

LIBRARY = torch.library.Library("_C", "FRAGMENT")
QUANTIZATION = "vllm.model_executor.layers.quantization"


class Meter:
    """An extension of vLLM's worker."""

    def memory(self):
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        return [resident, torch.cuda.memory_reserved(), torch.cuda.memory_allocated()]


def _append(path, line):
    with Path(path).open("a") as log:
        print(line, file=log)


def _share_the_card(config, local_rank):
    """NCCL lets ranks do that if it takes them for different machines."""
    os.environ.setdefault("NCCL_HOSTID", str(local_rank))
    return 0


def _all_gatherv(group, tensors, dim=0, sizes=None):
    """vLLM has this and the next only for GPUs."""
    torch.distributed.all_gather_object(of_ranks := [None] * group.world_size, tensors, group.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*of_ranks, strict=True)]


def _reduce_scatterv(group, tensor, dim=-1, sizes=None, **others):
    torch.distributed.all_reduce(total := tensor.float().clone(), group=group.cpu_group)
    return total.split(sizes or total.shape[dim] // group.world_size, dim)[group.rank_in_group].to(tensor.dtype)


def _attend_to_images_with_triton(platform):
    """vLLM attends by itself where an image's tokens see each other, and the wheel lacks its kernel for CPUs."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    usual = platform.get_attn_backend_cls

    def choose(named, attn_selector_config, **others):
        if not attn_selector_config.use_mm_prefix:
            return usual(named, attn_selector_config, **others)
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)).start()
        return AttentionBackendEnum.TRITON_ATTN.get_path()

    mock.patch.object(type(platform), "get_attn_backend_cls", staticmethod(choose)).start()


def register():
    import vllm
    from vllm.platforms import current_platform

    vllm.__version__ = os.environ.get("TEST_VLLM_VERSION", vllm.__version__)
    # It would start a process to look at each model's class.
    mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()).start()
    if os.environ.get("TEST_VLLM_DRIFTS"):  # As a hook might that has kept its signature.
        from vllm.model_executor.layers.logits_processor import LogitsProcessor

        forward = LogitsProcessor.forward
        LogitsProcessor.forward = lambda *args, **given: 1.3 * forward(*args, **given)
    if path := os.environ.get("TEST_VLLM_LOG"):  # From every process of an engine.
        logging.getLogger("vllm.wootz").addFilter(lambda record: _append(path, record.getMessage()) or True)
    if not current_platform.is_cpu():
        if torch.cuda.device_count() == 1:
            mock.patch("vllm.config.ParallelConfig.get_local_gpu_index", _share_the_card).start()
        return
    LIBRARY.impl(LIBRARY.define("init_cpu_memory_env(int[] n) -> ()"), lambda n: None, "CompositeExplicitAutograd")
    communicator = "vllm.distributed.device_communicators.cpu_communicator.CpuCommunicator"
    mock.patch.multiple(communicator, all_gatherv=_all_gatherv, reduce_scatterv=_reduce_scatterv).start()
    _attend_to_images_with_triton(current_platform)
    mla = "vllm.model_executor.layers.attention.mla_attention"
    backend = mock.MagicMock(get_name=lambda: "CUSTOM")
    backend.get_impl_cls().return_value = mock.Mock(dcp_world_size=1, pcp_world_size=1)
    mock.patch(f"{mla}.get_attn_backend", return_value=backend).start()
    mock.patch(f"{mla}.get_mla_prefill_backend").start()
    int4 = "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_wna16.select_wna16"
    for chooser in ("fp8.select_fp8", "modelopt.select_nvfp4", int4):
        mock.patch(f"{QUANTIZATION}.{chooser}_moe_backend", return_value=(None, None)).start()
    mxfp4 = "compressed_tensors.schemes.compressed_tensors_w4a4_mxfp4.init_mxfp4_linear_kernel"
    for chooser in ("fp8.init_fp8_linear_kernel", "modelopt.select_linear_kernel", mxfp4):
        mock.patch(f"{QUANTIZATION}.{chooser}").start()
